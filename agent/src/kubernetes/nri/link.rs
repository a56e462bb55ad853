//! A socket between two of holdover's own processes. Each message is a length and a protobuf.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use prost::Message;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

const ONE_FD: usize = rustix::cmsg_space!(ScmRights(1));

/// After a call that was cancelled, it is good only for dropping.
pub struct Link(pub UnixStream);

impl Link {
    pub fn from_fd(fd: OwnedFd) -> io::Result<Self> {
        let socket = std::os::unix::net::UnixStream::from(fd);
        socket.set_nonblocking(true)?;
        UnixStream::from_std(socket).map(Self)
    }

    pub async fn send(&mut self, message: &impl Message) -> io::Result<()> {
        let len = u32::try_from(message.encoded_len()).map_err(io::Error::other)?;
        let mut bytes = len.to_be_bytes().to_vec();
        message.encode(&mut bytes)?;
        self.0.write_all(&bytes).await
    }

    pub async fn receive<M: Message + Default>(&mut self) -> io::Result<M> {
        let mut bytes = vec![0; self.0.read_u32().await? as usize];
        self.0.read_exact(&mut bytes).await?;
        Ok(M::decode(&bytes[..])?)
    }

    /// Sends one byte, with a descriptor if there is one.
    pub async fn send_fd(&mut self, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let send = || {
            let mut space = [MaybeUninit::uninit(); ONE_FD];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
            Ok(sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
        };
        self.0.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    pub async fn receive_fd(&mut self) -> io::Result<Option<OwnedFd>> {
        let receive = || {
            let (mut space, mut byte) = ([MaybeUninit::uninit(); ONE_FD], [0]);
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let data = &mut [IoSliceMut::new(&mut byte)];
            if recvmsg(&self.0, data, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            Ok(control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
                _ => None,
            }))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }

    /// Returns when the other end, which must have nothing to say, has gone. It can be cancelled.
    pub async fn closed(&mut self) {
        let _ = self.0.read_u8().await;
    }
}
