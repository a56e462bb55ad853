//! The runtime's calls, on their way to the engine. They are taken in order, answered or not.

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;

/// Beyond this the agent stops answering, and the supervisor's list makes up for what it misses.
const MAX_CALLS: usize = 1024;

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

    /// Waits only for room.
    pub async fn push(&self, work: impl Future<Output = ()> + Send + 'static) {
        let _ = self.0.send(Box::pin(work)).await;
    }
}
