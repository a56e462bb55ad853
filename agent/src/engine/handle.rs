//! The way to the engine from other tasks. Commands queue by their sender's kind, and the queues take turns.

use std::sync::Arc;
use std::time::Duration;

use resource_manager::Moment;
use tokio::sync::{mpsc, oneshot};

use super::Engine;
use super::deferred::sleep_until;
use crate::linux::now;
use crate::linux::process::Process;

const QUEUED: usize = 64;
/// After a query that took longer than a timer's tick, the next waits this many times as long.
const PAUSE_FACTOR: u32 = 4;
/// A query during which the agent was stopped seems to have taken for ever.
const MAX_PAUSE: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(1);

/// Something that the engine does between two of its steps. All that it changes is stored before its reply is sent.
pub trait Command: Send + 'static {
    type Reply: Send + 'static;
    /// It comes from the runtime, the kubelet or the API server, and so must not queue behind clients.
    const IS_URGENT: bool = false;

    fn execute(self, engine: &mut Engine) -> Self::Reply;
}

pub(super) type Queued = Box<dyn FnOnce(&mut Engine) + Send>;

#[derive(Clone)]
pub struct Handle {
    events: mpsc::UnboundedSender<Queued>,
    urgent: mpsc::Sender<Queued>,
    commands: mpsc::Sender<Queued>,
    queries: mpsc::Sender<Queued>,
}

/// The engine's end.
pub struct Inbox {
    pub(super) events: mpsc::UnboundedReceiver<Queued>,
    pub(super) requests: Requests,
}

pub(super) struct Requests {
    urgent: mpsc::Receiver<Queued>,
    commands: mpsc::Receiver<Queued>,
    queries: mpsc::Receiver<Queued>,
    paused_until: Option<Moment>,
}

impl Handle {
    pub fn new() -> (Self, Inbox) {
        let events = mpsc::unbounded_channel();
        let [urgent, commands, queries] = [(); 3].map(|()| mpsc::channel(QUEUED));
        let handle =
            Self { events: events.0, urgent: urgent.0, commands: commands.0, queries: queries.0 };
        let (urgent, commands, queries) = (urgent.1, commands.1, queries.1);
        let requests = Requests { urgent, commands, queries, paused_until: None };
        (handle, Inbox { events: events.1, requests })
    }

    /// `None` if the agent is stopping.
    pub async fn send<C: Command>(&self, command: C) -> Option<C::Reply> {
        let queue = if C::IS_URGENT { &self.urgent } else { &self.commands };
        call(queue, |engine| command.execute(engine)).await
    }

    /// Sends an event of a workload's without waiting. The number of holds bounds these.
    pub fn notify(&self, event: impl Command<Reply = ()>) {
        let _ = self.events.send(Box::new(|engine| event.execute(engine)));
    }

    pub fn notify_on_exit(&self, process: Arc<Process>, event: impl Command<Reply = ()>) {
        let engine = self.clone();
        tokio::spawn(async move {
            process.exited().await;
            engine.notify(event);
        });
    }

    /// Reads the engine's state. That can cost as much as there are holds, so queries get a bounded share of its time.
    pub async fn query<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Engine) -> T + Send + 'static,
    ) -> Option<T> {
        let timed = |engine: &mut Engine| {
            let began = now();
            engine.catch_up();
            let answer = read(engine);
            let cost = now().since(began);
            if cost > TICK {
                engine.io.inbox.requests.paused_until =
                    Some(now() + MAX_PAUSE.min(cost * PAUSE_FACTOR));
            }
            answer
        };
        call(&self.queries, timed).await
    }
}

async fn call<T: Send + 'static>(
    queue: &mpsc::Sender<Queued>,
    run: impl FnOnce(&mut Engine) -> T + Send + 'static,
) -> Option<T> {
    let (reply, answer) = oneshot::channel();
    queue.send(Box::new(move |engine| drop(reply.send(run(engine))))).await.ok()?;
    answer.await.ok()
}

impl Requests {
    pub async fn next(&mut self) -> Option<Queued> {
        let query = async {
            if self.paused_until.is_some() {
                sleep_until(self.paused_until).await;
                self.paused_until = None;
            }
            self.queries.recv().await
        };
        tokio::select! {
            Some(command) = self.urgent.recv() => Some(command),
            Some(command) = self.commands.recv() => Some(command),
            Some(query) = query => Some(query),
            else => None,
        }
    }
}
