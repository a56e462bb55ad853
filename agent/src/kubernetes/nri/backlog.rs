//! The runtime's calls, on their way to the engine. They are taken in order, answered or not.

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;

/// Beyond this the connection is dropped, and the runtime's list makes up for what was missed.
pub const MAX_CALLS: usize = 1024;

#[derive(Clone)]
pub struct Backlog(mpsc::Sender<BoxFuture<'static, ()>>);

impl Backlog {
    pub fn start() -> Self {
        let (backlog, mut calls) = mpsc::channel::<BoxFuture<'static, ()>>(MAX_CALLS);
        tokio::spawn(async move {
            while let Some(call) = calls.recv().await {
                call.await;
            }
        });
        Self(backlog)
    }

    pub fn is_full(&self) -> bool {
        self.0.capacity() == 0
    }

    /// Waits only for room.
    pub async fn push(&self, work: impl Future<Output = ()> + Send + 'static) {
        let _ = self.0.send(Box::pin(work)).await;
    }
}
