//! Undoes what editors, terminals and chat programs do to a text. Every line keeps its number,
//! and every string its characters.

use std::io::Read;

use flate2::read::MultiGzDecoder;
use itertools::Itertools;

use super::limits::{TEXT_BYTES, more_than};
use crate::diagnostic::{Error, Result};

const ESCAPE: char = '\x1b';
const SAVE_AS: &str = "a text must be saved as UTF-8, or as UTF-16 with a byte order mark";

/// Recovers the original text from the bytes of the file `name`.
pub(crate) fn text(name: &str, bytes: Vec<u8>) -> Result<String> {
    let text = decoded(&unpacked(name, bytes)?);
    unfenced(name, text.map_err(|why| Error::new(format!("{name} is not text: {why}")))?)
}

pub(crate) fn unpacked(name: &str, bytes: Vec<u8>) -> Result<Vec<u8>> {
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

/// Decodes `bytes`, strips colour codes and normalizes line ends, or says why it is not text.
pub(crate) fn decoded(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let line = |at: usize| 1 + text[..at].matches('\n').count();
    if let Some(at) = text.find('\0') {
        return Err(format!("line {} holds a NUL byte; {SAVE_AS}", line(at)));
    }
    if is_malformed {
        let at = text.find(char::REPLACEMENT_CHARACTER).unwrap_or_default();
        return Err(format!("line {} is not valid {}; {SAVE_AS}", line(at), encoding.name()));
    }
    let mut text = text.into_owned();
    // No format allows a raw escape or carriage return in a string, so no string is altered.
    if text.contains(ESCAPE) {
        text = anstream::adapter::strip_str(&text).to_string();
    }
    if text.contains('\r') {
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    }
    Ok(text)
}

/// Returns the contents of the Markdown fence in `text`, or all of `text` if it has none.
pub(crate) fn unfenced(name: &str, text: String) -> Result<String> {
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
