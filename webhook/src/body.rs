//! Reading a review's body, within bounds on its size, its time, and all bodies together.
//!
//! The limits of axum 0.8, tower 0.5 and tower-http 0.7 cannot give the same answers:
//!
//! - tower's `ConcurrencyLimit` counts requests and not bytes, and cannot give up after a wait.
//! - tower-http's `RequestBodyDeadline` starts when the request arrives, so the wait for room would
//!   count against the sender.
//! - tower-http's `RequestBodyLimit` answers with a fixed text that does not name the limit.
//! - axum's `DefaultBodyLimit` refuses a body only while reading it, so after the wait for room. Its
//!   `Bytes` extractor keeps every chunk and then copies them, which takes twice the reserved room.

use std::time::Duration;

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use futures::StreamExt;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

/// A review can hold two objects of 3 MiB each, which is the API server's limit.
const LARGEST_MIB: usize = 7;
/// Nearly all reviews are smaller than this. Small reviews have room that large reviews cannot take.
const SMALL: usize = 256 << 10;
const SMALL_ROOM_MIB: usize = 24;
const LARGE_ROOM_MIB: usize = 2 * LARGEST_MIB;
/// How long a review waits for room. The reviews before it are usually answered in milliseconds.
const AWAIT_ROOM: Duration = Duration::from_secs(2);
const AWAIT_BODY: Duration = Duration::from_secs(5);

/// The room for bodies in memory. Each permit is a byte.
pub struct Bodies {
    small: Semaphore,
    large: Semaphore,
}

/// A body that has been read. It keeps its room until it is dropped.
pub struct Buffered<'a> {
    pub bytes: Vec<u8>,
    _room: SemaphorePermit<'a>,
}

impl Default for Bodies {
    fn default() -> Self {
        Self {
            small: Semaphore::new(SMALL_ROOM_MIB << 20),
            large: Semaphore::new(LARGE_ROOM_MIB << 20),
        }
    }
}

impl Bodies {
    pub async fn read(&self, body: Body) -> Result<Buffered<'_>, (StatusCode, String)> {
        let too_large = || {
            (StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than {LARGEST_MIB} MiB"))
        };
        let length = body.size_hint().exact().map_or(LARGEST_MIB << 20, |length| length as usize);
        if length > LARGEST_MIB << 20 {
            return Err(too_large());
        }
        let (small, large) = ((&self.small, SMALL_ROOM_MIB), (&self.large, LARGE_ROOM_MIB));
        let (room, mib) = if length <= SMALL { small } else { large };
        let Ok(Ok(room)) = timeout(AWAIT_ROOM, room.acquire_many(length as u32)).await else {
            let why = format!("reviews of {mib} MiB in all are under way; try again");
            return Err((StatusCode::SERVICE_UNAVAILABLE, why));
        };

        let read = async {
            let (mut bytes, mut chunks) = (Vec::with_capacity(length), body.into_data_stream());
            while let Some(chunk) = chunks.next().await {
                let chunk = chunk.map_err(|error| {
                    (StatusCode::BAD_REQUEST, format!("cannot read the body: {error}"))
                })?;
                if bytes.len() + chunk.len() > length {
                    return Err(too_large());
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(Buffered { bytes, _room: room })
        };
        timeout(AWAIT_BODY, read).await.map_err(|_| {
            (StatusCode::REQUEST_TIMEOUT, format!("the body did not arrive within {AWAIT_BODY:?}"))
        })?
    }
}
