//! The `commsat` command.

fn main() -> std::process::ExitCode {
    commsat::run_command_line()
}
