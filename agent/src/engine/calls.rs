//! The way to the engine from other tasks. Callers queue by kind, and the kinds take turns.

use std::time::Duration;

use resource_manager::Moment;
use tokio::sync::{mpsc, oneshot};

use super::{Engine, sleep_until};
use crate::linux::now;

const QUEUED: usize = 64;
/// After a look that took longer than a timer's tick, the next waits this many times as long.
const REST: u32 = 4;
/// A look in which the agent was stopped seems to have taken for ever.
const LONGEST_REST: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(1);

type Call = Box<dyn FnOnce(&mut Engine) + Send>;

#[derive(Clone)]
pub struct Handle(mpsc::Sender<Call>);

impl Handle {
    /// Runs `call` between two steps of the engine. `None` if the agent is stopping.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.0.send(Box::new(move |engine| drop(reply.send(call(engine))))).await.ok()?;
        answer.await.ok()
    }
}

#[derive(Clone)]
pub struct Handles {
    /// For the runtime, the API server and the kubelet.
    pub node: Handle,
    /// For what clients ask to be done.
    pub jobs: Handle,
    /// For what changes nothing, and can cost as much as there are holds.
    pub looks: Handle,
}

pub(super) struct Calls {
    node: mpsc::Receiver<Call>,
    jobs: mpsc::Receiver<Call>,
    looks: mpsc::Receiver<Call>,
    resting_until: Option<Moment>,
}

pub(super) struct Taken {
    call: Call,
    is_look: bool,
}

pub(super) fn open() -> (Handles, Calls) {
    let [(to_node, node), (to_jobs, jobs), (to_looks, looks)] =
        [(); 3].map(|()| mpsc::channel(QUEUED));
    let handles = Handles { node: Handle(to_node), jobs: Handle(to_jobs), looks: Handle(to_looks) };
    (handles, Calls { node, jobs, looks, resting_until: None })
}

impl Calls {
    pub async fn next(&mut self) -> Option<Taken> {
        let look = async {
            if self.resting_until.is_some() {
                sleep_until(self.resting_until).await;
                self.resting_until = None;
            }
            self.looks.recv().await
        };
        tokio::select! {
            Some(call) = self.node.recv() => Some(Taken { call, is_look: false }),
            Some(call) = self.jobs.recv() => Some(Taken { call, is_look: false }),
            Some(call) = look => Some(Taken { call, is_look: true }),
            else => None,
        }
    }
}

impl Engine {
    pub(super) async fn answer(&mut self, Taken { call, is_look }: Taken) {
        let began = now();
        if is_look {
            self.catch_up();
        }
        call(self);
        let cost = now().since(began);
        if is_look && cost > TICK {
            self.calls.resting_until = Some(now() + LONGEST_REST.min(cost * REST));
        }
        // The kernel's news is read only when this task lets go of the thread.
        tokio::task::yield_now().await;
    }
}

#[cfg(test)]
impl Handle {
    /// One whose engine has stopped.
    pub fn closed() -> Self {
        Self(mpsc::channel(1).0)
    }

    /// One whose engine hangs for as long as the second value is kept.
    pub fn hung() -> (Self, impl Sized) {
        let (handle, calls) = mpsc::channel(QUEUED);
        (Self(handle), calls)
    }
}
