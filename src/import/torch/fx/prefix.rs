//! What launchers and loggers put before each line that a process prints.

/// Lines with equal prefixes were printed by one process, from one place. The time is left out.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Prefix<'a> {
    /// A launcher's name for the process.
    pub process: &'a str,
    pub rank: Option<usize>,
    /// The process id and the line of PyTorch that logged.
    pub logger: &'a str,
    /// The name that `TORCH_LOGS` asked for, such as `post_grad_graphs`.
    pub artifact: &'a str,
}

impl<'a> Prefix<'a> {
    /// The prefix of `line`, and the rest of it with its indentation.
    pub fn split(line: &'a str) -> (Self, &'a str) {
        let Some((before, logger, mut line)) = glog(line) else { return Self::labels(line) };
        // Anything may precede PyTorch's own label, such as a host's name or a progress bar.
        let (mut prefix, _) = Self::labels(&before[before.rfind("[rank").unwrap_or(0)..]);
        prefix.logger = logger;
        while let Some((tag, rest)) = tag(line) {
            (prefix.artifact, line) = (tag.strip_prefix("__").unwrap_or_default(), rest);
        }
        (prefix, line)
    }

    fn labels(mut line: &'a str) -> (Self, &'a str) {
        let mut prefix = Self::default();
        while let Some(rest) = prefix.launcher(line).or_else(|| after_time(line)) {
            line = rest;
        }
        (prefix, line)
    }

    /// Consumes one label. PyTorch's label comes last, so it overrides a launcher's local rank.
    fn launcher(&mut self, line: &'a str) -> Option<&'a str> {
        let (label, rest) = match line.trim_start().as_bytes().first()? {
            // torchrun's and PyTorch's `[rank3]:`, and mpirun's `[1,3]<stdout>:`.
            b'[' => line.split_once(':').filter(|(label, _)| label.ends_with([']', '>']))?,
            // srun's ` 3:`.
            b'0'..=b'9' => line.split_once(':').filter(|(_, rest)| !starts_with_digit(rest))?,
            // Ray's and vLLM's `(Worker pid=123)`, which does not tell the rank.
            b'(' => {
                let (label, rest) = line.split_once(')').filter(|(l, _)| l.contains("pid="))?;
                self.process = label;
                return Some(rest);
            }
            _ => return None,
        };
        let inside = label.trim_start().split(']').next()?;
        let name = inside.trim_end_matches(|c: char| c.is_ascii_digit());
        if name.contains(' ') || !(name.is_empty() || name.starts_with('[')) {
            return None;
        }
        (self.process, self.rank) = (label, Some(inside[name.len()..].parse().ok()?));
        Some(rest)
    }
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
}

/// What follows `2026-01-31T12:00:00Z`, as containers log it, or `[2026-01-31 12:00:00,123]`.
fn after_time(line: &str) -> Option<&str> {
    let (date, end) = line.strip_prefix('[').map_or((line, ' '), |date| (date, ']'));
    let [b'1' | b'2', _, _, _, b'-', _, _, b'-', _, _, after, ..] = *date.as_bytes() else {
        return None;
    };
    (end == ']' || after == b'T').then(|| date.split_once(end).map_or("", |(_, rest)| rest))
}

/// Splits a line at a header like `V0131 12:00:00.123000 456 torch/file.py:78]`.
fn glog(line: &str) -> Option<(&str, &str, &str)> {
    const TIME: &str = "0000 00:00:00";
    let fits = |(&own, wanted): (&u8, u8)| own == wanted || own.is_ascii_digit() && wanted == b'0';
    let is_start = |w: &[u8]| {
        matches!(w[0], b'V' | b'I' | b'W' | b'E' | b'C')
            && w[1..].iter().zip(TIME.bytes()).all(fits)
    };
    let (before, header) =
        line.split_at(line.as_bytes().windows(1 + TIME.len()).position(is_start)?);
    let (logger, rest) = header[TIME.len()..].split_once(' ')?.1.split_once(']')?;
    Some((before, logger, rest))
}

/// The inside of ` [0/0]` or ` [__graph_code]`, and what follows.
fn tag(line: &str) -> Option<(&str, &str)> {
    line.strip_prefix(" [")?.split_once(']').filter(|(tag, _)| !tag.contains(' '))
}
