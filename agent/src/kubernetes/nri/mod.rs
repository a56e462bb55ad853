//! The NRI plugin: the gate through which the container runtime asks before it creates a container.
//! A call goes from `wire` through `session` to `calls`, which has `reading` make a spec for the engine.

mod backlog;
mod calls;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod gpus;
mod load;
mod reading;
mod runtime;
mod session;
mod volumes;
mod wire;

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use resource_manager::{DeviceKind, DeviceNode};
use tokio::net::UnixStream;
use tokio::sync::oneshot;

use self::backlog::Backlog;
pub use self::calls::Calls;
use self::session::{Disconnected, Session};
use super::health::GATE;
use crate::util::lock;

#[allow(clippy::all, reason = "generated")]
mod api {
    include!(concat!(env!("OUT_DIR"), "/nri.rs"));
}

impl api::Device {
    fn node(&self) -> Option<DeviceNode> {
        let kind = match &*self.r#type {
            "b" => DeviceKind::Block,
            "c" | "u" => DeviceKind::Char,
            _ => return None,
        };
        let (major, minor) = (self.major.try_into().ok()?, self.minor.try_into().ok()?);
        Some(DeviceNode { kind, major, minor })
    }
}

/// Containers pass ungated between tries, and a try costs one system call, so the pauses are short.
const RECONNECT: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(Duration::from_millis(250))
    .without_max_times();
/// After a runtime has turned the plugin down. Each registration holds up its containers.
const AFTER_REFUSAL: ExponentialBuilder = RECONNECT.with_max_delay(Duration::from_secs(10));

/// Keeps the plugin connected. Never returns.
pub async fn serve<T>(calls: Calls) -> T {
    let backlog = Backlog::start();
    let (mut pauses, mut long_pauses) = (RECONNECT.build(), AFTER_REFUSAL.build());
    loop {
        let path = &calls.config.nri_socket.0;
        let (cause, pause) = match UnixStream::connect(path).await {
            Ok(socket) => {
                let mut session = Session::new(socket, calls.clone(), backlog.clone());
                let Err(cause) = session.run().await;
                if session.was_synchronised() {
                    (pauses, long_pauses) = (RECONNECT.build(), AFTER_REFUSAL.build());
                }
                (cause, long_pauses.next())
            }
            Err(error) => (Disconnected::Connect(path.clone(), error), pauses.next()),
        };
        // After the calls that are still queued. Connecting to an engine that hangs would only fill the backlog again.
        let (done, drained) = oneshot::channel();
        let health = calls.health.clone();
        health.fail(GATE, &cause);
        let mark_down = async move {
            *lock(&health.gate) = None;
            health.fail(GATE, cause);
            let _ = done.send(());
        };
        backlog.push(mark_down).await;
        let _ = drained.await;
        tokio::time::sleep(pause.unwrap_or_default()).await;
    }
}
