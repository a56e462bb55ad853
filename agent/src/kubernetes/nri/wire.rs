//! NRI's framing. The `ttrpc` crate takes only sockets of its own, and has no multiplexer.
//!
//! One socket carries two ttrpc connections, each cut into frames at any byte.
//!
//! ```text
//! frame:   u32 connection, u32 length, bytes
//! message: u32 length, u32 stream, u8 type, u8 flags, protobuf
//! ```

use std::io;

use prost::Message as _;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::api;

/// The runtime calls the plugin on the first, and the plugin calls the runtime on the second.
const PLUGIN: u32 = 1;
const RUNTIME: u32 = 2;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
const FRAME_HEADER: usize = 8;
const HEADER: usize = 10;
const READ_SIZE: usize = 8192;
/// ttrpc's own limit.
const MAX_MESSAGE: usize = 4 << 20;
/// The runtime drops a connection whose frame does not fit its read buffer.
const MAX_FRAME_SENT: usize = 4096;

#[derive(Debug, PartialEq)]
pub enum Incoming {
    /// With the stream to answer on.
    Call(u32, api::Call),
    Reply(api::Reply),
}

pub struct Wire<S> {
    pub socket: S,
    pub unread: Unread,
}

/// What has been taken from the socket, and is not yet a whole message.
#[derive(Clone, Default)]
pub struct Unread {
    pub frames: Vec<u8>,
    pub plugin: Vec<u8>,
    pub runtime: Vec<u8>,
}

impl Unread {
    /// Moves the first frame to its connection, if all of it has come.
    fn take_frame(&mut self) -> io::Result<bool> {
        let Some(&[a, b, c, d, e, f, g, h]) = self.frames.first_chunk() else { return Ok(false) };
        let len = u32::from_be_bytes([e, f, g, h]) as usize;
        let pending = match u32::from_be_bytes([a, b, c, d]) {
            _ if len > HEADER + MAX_MESSAGE => {
                return Err(invalid(format!("a frame of {len} bytes")));
            }
            PLUGIN => &mut self.plugin,
            RUNTIME => &mut self.runtime,
            other => return Err(invalid(format!("a frame for connection {other}"))),
        };
        let Some(body) = self.frames.get(FRAME_HEADER..FRAME_HEADER + len) else {
            return Ok(false);
        };
        pending.extend_from_slice(body);
        self.frames = self.frames.split_off(FRAME_HEADER + len);
        Ok(true)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Wire<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, unread: Unread::default() }
    }

    /// It can be cancelled, and loses nothing.
    pub async fn receive(&mut self) -> io::Result<Incoming> {
        let Self { socket, unread } = self;
        loop {
            if let Some((stream, bytes)) = take_message(&mut unread.plugin, REQUEST)? {
                return Ok(Incoming::Call(stream, api::Call::decode(&bytes[..])?));
            }
            if let Some((_, bytes)) = take_message(&mut unread.runtime, RESPONSE)? {
                return Ok(Incoming::Reply(api::Reply::decode(&bytes[..])?));
            }
            if !unread.take_frame()? {
                unread.frames.reserve(READ_SIZE);
                if socket.read_buf(&mut unread.frames).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
        }
    }

    /// The plugin makes one call on a connection, so it has the first stream.
    pub async fn call(&mut self, call: &api::Call) -> io::Result<()> {
        let bytes = frames(RUNTIME, 1, REQUEST, &call.encode_to_vec(), MAX_FRAME_SENT);
        self.socket.write_all(&bytes).await
    }

    pub async fn reply(&mut self, stream: u32, reply: &api::Reply) -> io::Result<()> {
        let bytes = frames(PLUGIN, stream, RESPONSE, &reply.encode_to_vec(), MAX_FRAME_SENT);
        self.socket.write_all(&bytes).await
    }
}

fn frames(connection: u32, stream: u32, kind: u8, body: &[u8], most: usize) -> Vec<u8> {
    let len = |bytes: &[u8]| (bytes.len() as u32).to_be_bytes();
    let message = [&len(body)[..], &stream.to_be_bytes(), &[kind, 0], body].concat();
    let frame = |part: &[u8]| [&connection.to_be_bytes()[..], &len(part), part].concat();
    message.chunks(most).flat_map(frame).collect()
}

/// The first message and its stream, once all of it has come.
fn take_message(pending: &mut Vec<u8>, expected: u8) -> io::Result<Option<(u32, Vec<u8>)>> {
    let Some(&[a, b, c, d, e, f, g, h, kind, _flags]) = pending.first_chunk() else {
        return Ok(None);
    };
    let (len, stream) =
        (u32::from_be_bytes([a, b, c, d]) as usize, u32::from_be_bytes([e, f, g, h]));
    if len > MAX_MESSAGE || kind != expected {
        return Err(invalid(format!("a message of type {kind} and {len} bytes")));
    }
    let Some(body) = pending.get(HEADER..HEADER + len).map(<[u8]>::to_vec) else { return Ok(None) };
    *pending = pending.split_off(HEADER + len);
    Ok(Some((stream, body)))
}

fn invalid(what: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it sent {what}, which is not NRI"))
}

/// The runtime's end of the socket.
#[cfg(test)]
pub mod runtime {
    use super::*;

    pub fn call(stream: u32, call: &api::Call, most: usize) -> Vec<u8> {
        frames(PLUGIN, stream, REQUEST, &call.encode_to_vec(), most)
    }

    pub fn reply(reply: &api::Reply) -> Vec<u8> {
        frames(RUNTIME, 1, RESPONSE, &reply.encode_to_vec(), MAX_FRAME_SENT)
    }

    /// The next reply from the plugin. Its calls are skipped.
    pub async fn next_reply(socket: &mut (impl AsyncRead + Unpin)) -> api::Reply {
        let mut pending = Vec::new();
        loop {
            let connection = socket.read_u32().await.unwrap();
            let mut frame = vec![0; socket.read_u32().await.unwrap() as usize];
            assert!(frame.len() <= MAX_FRAME_SENT);
            socket.read_exact(&mut frame).await.unwrap();
            pending.extend(frame.into_iter().filter(|_| connection == PLUGIN));
            if let Some((_, body)) = take_message(&mut pending, RESPONSE).unwrap() {
                return api::Reply::decode(&body[..]).unwrap();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn fed(bytes: &[u8]) -> Wire<tokio::io::DuplexStream> {
        let (mut theirs, ours) = tokio::io::duplex(1 << 20);
        theirs.write_all(bytes).await.unwrap();
        Wire::new(ours)
    }

    #[tokio::test]
    async fn messages_are_put_together_wherever_frames_cut_them() {
        let call = api::Call {
            method: "Configure".into(),
            payload: vec![7; 9000],
            ..api::Call::default()
        };
        for most in [1, 9, 4096, 1 << 20] {
            let (first, reply) =
                (runtime::call(3, &call, most), runtime::reply(&api::Reply::default()));
            let mut wire = fed(&[first, reply, runtime::call(5, &call, most)].concat()).await;
            assert_eq!(wire.receive().await.unwrap(), Incoming::Call(3, call.clone()));
            assert_eq!(wire.receive().await.unwrap(), Incoming::Reply(api::Reply::default()));
            assert_eq!(wire.receive().await.unwrap(), Incoming::Call(5, call.clone()));
            assert_eq!(wire.receive().await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        }
    }

    #[tokio::test]
    async fn a_long_reply_goes_out_in_frames_that_the_runtime_can_read() {
        let (mut theirs, ours) = tokio::io::duplex(1 << 20);
        let reply = api::Reply { status: None, payload: vec![7; 20_000] };
        Wire::new(ours).reply(3, &reply).await.unwrap();
        assert_eq!(runtime::next_reply(&mut theirs).await, reply);
    }

    #[tokio::test]
    async fn what_is_too_long_or_not_nri_ends_the_connection() {
        let huge_message = [0, 0, 0, 1, 0, 0, 0, 10, 0, 0x40, 0, 1, 0, 0, 0, 1, REQUEST, 0];
        let not_protobuf = frames(PLUGIN, 1, REQUEST, &[0xff], 100);
        let wrong_type = frames(PLUGIN, 1, RESPONSE, &[], 100);
        for bytes in [
            &[0, 0, 0, 1, 0xff, 0, 0, 0][..],
            &[0, 0, 0, 3, 0, 0, 0, 0],
            &huge_message,
            &not_protobuf,
            &wrong_type,
        ] {
            let error = fed(bytes).await.receive().await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{bytes:?}");
        }
    }
}
