//! Undoes what editors, terminals and chat programs do to a text. Every line keeps its number.

use std::io::Read;

use flate2::read::MultiGzDecoder;
use itertools::Itertools;

use super::limits::{TEXT_BYTES, more_than};
use crate::diagnostic::{Error, Result};

const ESCAPE: char = '\x1b';
const NO_BREAK_SPACE: char = '\u{a0}';
/// A byte order mark, a zero-width space, and the end-of-file mark of DOS.
const INVISIBLE: [char; 3] = ['\u{feff}', '\u{200b}', '\x1a'];

/// The text that the file `name` was saved from.
pub(crate) fn text(name: &str, bytes: Vec<u8>) -> Result<String> {
    let text = decoded(unpacked(name, bytes)?);
    unfenced(name, text.map_err(|why| Error::new(format!("{name} is not text: {why}")))?)
}

pub(super) fn unpacked(name: &str, bytes: Vec<u8>) -> Result<Vec<u8>> {
    if !bytes.starts_with(&[0x1f, 0x8b]) {
        return Ok(bytes);
    }
    let damaged = |why| Error::new(format!("{name}: the gzip file is damaged or cut off: {why}"));
    let (mut decoder, mut unpacked) = (MultiGzDecoder::new(&*bytes), vec![]);
    decoder.by_ref().take(TEXT_BYTES as u64 - 1).read_to_end(&mut unpacked).map_err(damaged)?;
    if decoder.read(&mut [0]).map_err(damaged)? > 0 {
        return Err(Error::new(format!("{name} unpacks to {}", more_than(TEXT_BYTES as u64))));
    }
    Ok(unpacked)
}

/// The plain text in `bytes`, whatever its encoding, colours and line ends, or why it is none.
pub(super) fn decoded(bytes: Vec<u8>) -> Result<String, String> {
    let text = match *bytes {
        [0xff, 0xfe, 0, 0, ..] => utf32(&bytes, u32::from_le_bytes),
        [0, 0, 0xfe, 0xff, ..] => utf32(&bytes, u32::from_be_bytes),
        [0xff, 0xfe, ..] | [1..0x80, 0, 1..0x80, 0, ..] => utf16(&bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..0x80, 0, 1..0x80, ..] => utf16(&bytes, u16::from_be_bytes),
        _ => Some(String::from_utf8(bytes).unwrap_or_else(|error| mixed(error.as_bytes()))),
    };
    let mut text = text.ok_or("its UTF-16 or UTF-32 is damaged or cut off")?;
    if let Some(at) = text.find('\0') {
        return Err(format!("line {} holds a NUL byte", 1 + text[..at].matches('\n').count()));
    }
    if text.contains(ESCAPE) {
        text = anstream::adapter::strip_str(&text).to_string();
    }
    if text.contains('\r') {
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    }
    if !text.is_ascii() || text.contains('\x1a') {
        text = text.replace(INVISIBLE, "").replace(NO_BREAK_SPACE, " ");
    }
    Ok(text)
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (units, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(units.iter().copied().map(unit)).try_collect().ok()
}

fn utf32(bytes: &[u8], unit: fn([u8; 4]) -> u32) -> Option<String> {
    let (units, []) = bytes.as_chunks() else { return None };
    units.iter().copied().map(unit).map(char::from_u32).collect()
}

/// UTF-8 as far as it is valid, and Latin-1 elsewhere.
fn mixed(bytes: &[u8]) -> String {
    let chunks = bytes.utf8_chunks();
    chunks.flat_map(|c| c.valid().chars().chain(c.invalid().iter().map(|&b| b.into()))).collect()
}

/// What stands in the Markdown fence of `text`, if it has one.
pub(super) fn unfenced(name: &str, text: String) -> Result<String> {
    let is_fence = |line: &str| ["```", "~~~"].iter().any(|f| line.trim_start().starts_with(f));
    let fences = text.lines().positions(is_fence).take(3).collect_vec();
    let why = match *fences {
        [] => return Ok(text),
        [open, close] => {
            let inside = text.split_inclusive('\n').take(close).skip(open + 1);
            return Ok("\n".repeat(open + 1) + &String::from_iter(inside));
        }
        [_] => "this Markdown fence is not closed; is the file cut off?",
        _ => "a second Markdown fence starts here; give one to a file",
    };
    Err(Error::new(format!("{name}:{}: {why}", fences[fences.len() - 1] + 1)))
}
