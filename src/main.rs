//! The `commsat` command.

/// Importing, searching and checking all make many small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    commsat::run_command_line()
}
