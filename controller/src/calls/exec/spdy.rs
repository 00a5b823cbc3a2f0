//! The small part of SPDY/3.1 that running one command needs.
//!
//! kube 5 runs commands only over a WebSocket of protocol v5. The API server translates that protocol,
//! and reports `Success` even when its connection to the kubelet drops (kubernetes/kubernetes#137404).
//! It passes a WebSocket of protocol v4 on unchanged, but v4 cannot close standard input. SPDY is
//! passed on unchanged, and can close it.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

const CONTROL: [u8; 2] = [0x80, 3];
const SYN_STREAM: u8 = 1;
const SYN_REPLY: u8 = 2;
const FIN: u8 = 1;
/// A kubelet sends at most 32 KiB in one frame.
const MAX_FRAME_BYTES: u32 = 1 << 20;
/// Deflate with a window of 32 KiB, and without a dictionary.
const ZLIB_HEADER: [u8; 2] = [0x78, 0x01];

/// The streams of a command, by their IDs. They are opened in this order.
#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    /// This stream carries the command's outcome, as a `Status`.
    Error = 1,
    Stdin = 3,
    Stdout = 5,
    Stderr = 7,
}

pub enum Frame {
    Accepted(Stream),
    Data(Stream, Vec<u8>),
    Other,
}

impl Stream {
    pub const ALL: [Self; 4] = [Self::Error, Self::Stdin, Self::Stdout, Self::Stderr];

    fn with_id(id: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|stream| stream.id() == id)
    }

    fn id(self) -> [u8; 4] {
        (self as u32).to_be_bytes()
    }

    /// The frame that opens the stream. Its only header says which stream it is.
    pub fn open(self) -> Vec<u8> {
        let name = match self {
            Self::Error => "error",
            Self::Stdin => "stdin",
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        };
        let text = |text: &str| [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat();
        let headers = [1u32.to_be_bytes().to_vec(), text("streamtype"), text(name)].concat();
        // The headers of a connection are one zlib stream. An empty block flushes it.
        let start = if self == Self::Error { &ZLIB_HEADER[..] } else { &[] };
        let payload = [&self.id()[..], &[0; 6], start, &stored(&headers), &stored(&[])].concat();
        frame([CONTROL[0], CONTROL[1], 0, SYN_STREAM], 0, &payload)
    }

    /// The frames that send these bytes, and then close the stream.
    pub fn send(self, bytes: &[u8]) -> Vec<u8> {
        let data = bytes.chunks(32 << 10).flat_map(|chunk| frame(self.id(), 0, chunk));
        data.chain(frame(self.id(), FIN, &[])).collect()
    }
}

impl Frame {
    pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let head = from.read_u32().await?.to_be_bytes();
        let length = from.read_u32().await? & 0xff_ffff;
        if length > MAX_FRAME_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut payload = vec![0; length as usize];
        from.read_exact(&mut payload).await?;
        let frame = if head == [CONTROL[0], CONTROL[1], 0, SYN_REPLY] {
            payload.get(..4).and_then(Stream::with_id).map(Self::Accepted)
        } else {
            Stream::with_id(&head).map(|stream| Self::Data(stream, payload))
        };
        Ok(frame.unwrap_or(Self::Other))
    }
}

fn frame(head: [u8; 4], flags: u8, payload: &[u8]) -> Vec<u8> {
    let [_, length @ ..] = (payload.len() as u32).to_be_bytes();
    [&head[..], &[flags], &length, payload].concat()
}

/// A block of deflate that is not compressed.
fn stored(bytes: &[u8]) -> Vec<u8> {
    let length = bytes.len() as u16;
    [&[0][..], &length.to_le_bytes(), &(!length).to_le_bytes(), bytes].concat()
}
