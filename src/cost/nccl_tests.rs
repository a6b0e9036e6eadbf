//! Reads the output of nccl-tests as people paste it: with launchers' tags, log lines (which may
//! cut a row in two) and several runs in one file. Knows nothing of what the times are used for.

use std::collections::BTreeMap;

use itertools::Itertools;

const ELEMENT_TYPES: [&str; 13] = [
    "int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double", "bfloat16",
    "f8e4m3", "f8e5m2", "char",
];

/// The output of one run.
#[derive(Default)]
pub(crate) struct Table {
    /// As the header names it, such as `all_reduce_perf`.
    pub program: Option<String>,
    /// Each rank's host.
    pub hosts: BTreeMap<usize, String>,
    /// As the driver names it.
    pub gpu: Option<String>,
    /// Only those with a size and a time.
    pub rows: Vec<Row>,
}

pub(crate) struct Row {
    pub bytes: u64,
    pub out_of_place_us: f64,
    pub in_place_us: Option<f64>,
}

/// The runs in `text` that have rows.
pub(crate) fn parse(text: &str) -> Vec<Table> {
    let mut reader = Reader::default();
    text.lines().for_each(|line| reader.read(&without_tags(line)));
    reader.end_table();
    reader.tables
}

#[derive(Default)]
struct Reader {
    tables: Vec<Table>,
    table: Table,
    /// The size and the figures so far of a row that may go on in a later line.
    row: Option<(u64, Vec<String>)>,
}

impl Reader {
    fn read(&mut self, line: &str) {
        let words = before_log_message(line.split_whitespace().collect());
        if let Some(at) = words.iter().position(|word| ELEMENT_TYPES.contains(word))
            && let [.., bytes, count] = words[..at]
            && let (Ok(bytes), Ok(_)) = (bytes.parse(), count.parse::<u64>())
        {
            self.end_row();
            self.row = Some((bytes, figures(&words[at + 1..])));
        } else if let Some((_, program)) = line.split_once("Collective test starting:") {
            self.end_table();
            self.table.program = Some(program.trim().to_owned());
        } else if let Some((rank, host)) = placement(&words) {
            if self.row.is_some() {
                self.end_table();
            }
            self.table.hosts.insert(rank, host.to_owned());
            self.table.gpu = line.rsplit_once(']').map(|(_, name)| name.trim().to_owned());
        } else if let Some((_, row)) = &mut self.row
            && row.len() < 8
            && words.iter().all(|word| is_figure(word) || word.ends_with(':'))
        {
            row.extend(figures(&words));
        }
    }

    fn end_row(&mut self) {
        self.table.rows.extend(self.row.take().and_then(|(bytes, row)| Row::new(bytes, &row)));
    }

    fn end_table(&mut self) {
        self.end_row();
        let table = std::mem::take(&mut self.table);
        self.tables.extend((!table.rows.is_empty()).then_some(table));
    }
}

impl Row {
    /// Each half of a row is a time, two bandwidths and a count of errors. Only some versions put
    /// the root before them, and only the bandwidths always have a decimal point.
    fn new(bytes: u64, figures: &[String]) -> Option<Self> {
        let is_rate = |word: &String| word.contains('.') && !word.contains('e');
        let has_root =
            figures.first()?.parse::<i64>().is_ok() && figures.get(3).is_some_and(is_rate);
        let figures = &figures[has_root.into()..];
        let time = |word: &String| word.parse().ok().filter(|time| (1e-3..=1e12).contains(time));
        let in_place_us = (figures.len() >= 7).then(|| time(&figures[figures.len() - 4])).flatten();
        let out_of_place_us = time(figures.first()?)?;
        (bytes > 0 && bytes >> 62 == 0 && figures.len() >= 3).then_some(Self {
            bytes,
            out_of_place_us,
            in_place_us,
        })
    }
}

/// `line` without mpirun's `[1,0]<stdout>:`, which stands wherever the program flushed.
fn without_tags(line: &str) -> String {
    let (tagged, rest) = line.rsplit_once("<stdout>:").unwrap_or(("", line));
    let pieces = tagged.split("<stdout>:");
    pieces
        .map(|piece| piece.rsplit_once('[').map_or(piece, |(kept, _)| kept))
        .chain([rest])
        .join(" ")
}

/// `words` up to `host:pid:thread [device] NCCL INFO ...`.
fn before_log_message(mut words: Vec<&str>) -> Vec<&str> {
    if words.contains(&"NCCL") {
        let is_origin = |word: &&str| word.matches(':').count() >= 2 && !word.ends_with(':');
        words.truncate(words.iter().rposition(is_origin).unwrap_or(0));
    }
    words
}

/// The rank and host of `Rank 3 Group 0 Pid 17 on host device 3 ...`.
fn placement<'a>(words: &[&'a str]) -> Option<(usize, &'a str)> {
    let after = |name| words.iter().skip_while(|word| !word.ends_with(name)).nth(1).copied();
    after("Pid")?;
    let host = words.iter().skip_while(|word| **word != "on").nth(1)?;
    Some((after("Rank")?.parse().ok()?, host))
}

fn is_figure(word: &str) -> bool {
    word == "N/A" || word.parse::<f64>().is_ok()
}

fn figures(words: &[&str]) -> Vec<String> {
    words.iter().filter(|word| is_figure(word)).map(|&word| word.to_owned()).collect()
}
