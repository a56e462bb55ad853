//! A client's connection, which knows its [`Peer`].

use std::io;
use std::os::unix::net;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tokio::time::{Sleep, sleep};
use tonic::transport::server::Connected;

use super::limits::Share;
use super::peer::Peer;

/// How long one that is over a limit is kept, to be told so.
const TIME_TO_REFUSE: Duration = Duration::from_secs(5);

type Polled<T = ()> = Poll<io::Result<T>>;

pub struct Connection {
    stream: UnixStream,
    peer: Peer,
    expiry: Option<Pin<Box<Sleep>>>,
    _shares: Vec<Share>,
}

impl Connection {
    pub fn new((peer, stream, shares): (Peer, net::UnixStream, Vec<Share>)) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let expiry = peer.refusal.is_some().then(|| Box::pin(sleep(TIME_TO_REFUSE)));
        Ok(Self { stream: UnixStream::from_std(stream)?, peer, expiry, _shares: shares })
    }

    fn stream(&mut self, cx: &mut Context) -> io::Result<Pin<&mut UnixStream>> {
        match self.expiry.as_mut().map(|expiry| expiry.as_mut().poll(cx)) {
            Some(Poll::Ready(())) => Err(io::ErrorKind::TimedOut.into()),
            _ => Ok(Pin::new(&mut self.stream)),
        }
    }
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buf: &mut ReadBuf) -> Polled {
        self.stream(cx)?.poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, buf: &[u8]) -> Polled<usize> {
        self.stream(cx)?.poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
