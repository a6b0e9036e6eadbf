//! What passes between a rank and the hub.

use std::io::{self, Read, Write};

use commsat_runtime::{Error, Message};

#[derive(Debug)]
pub(super) enum Frame {
    /// To the hub, a rank's message. From it, one of every rank's, in order.
    Share(Message),
    /// The rank's process is still running.
    Beat,
    /// The rank has finished its work.
    Done,
    /// The job is over.
    Fail(Error),
}

const SHARE: u8 = 0;
const BEAT: u8 = 1;
const DONE: u8 = 2;
const FAILED: u8 = 3;
const REFUSED: u8 = 4;

impl Frame {
    pub(super) fn write(&self, mut to: impl Write) -> io::Result<()> {
        let mut send = |tag, body: &[u8]| {
            to.write_all(&[&[tag][..], &(body.len() as u64).to_le_bytes()].concat())?;
            to.write_all(body)
        };
        match self {
            Self::Share(message) => send(SHARE, message),
            Self::Beat => send(BEAT, &[]),
            Self::Done => send(DONE, &[]),
            Self::Fail(why) if why.is_bad_input() => send(REFUSED, why.to_string().as_bytes()),
            Self::Fail(why) => send(FAILED, why.to_string().as_bytes()),
        }
    }

    pub(super) fn read(mut from: impl Read) -> io::Result<Self> {
        let mut header = [0; 9];
        from.read_exact(&mut header)?;
        let [tag, len @ ..] = header;
        let (len, mut body) = (u64::from_le_bytes(len), Vec::new());
        if from.take(len).read_to_end(&mut body)? as u64 != len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let text = |body| String::from_utf8(body).map_err(io::Error::other);
        match tag {
            SHARE => Ok(Self::Share(body.into())),
            BEAT => Ok(Self::Beat),
            DONE => Ok(Self::Done),
            FAILED => Ok(Self::Fail(Error::Failed(text(body)?))),
            REFUSED => Ok(Self::Fail(Error::Input(text(body)?))),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
