//! The NRI plugin: the gate through which the container runtime asks before it creates a container.
//!
//! | File | Job |
//! | --- | --- |
//! | `wire.rs` | NRI's multiplexer, and ttrpc within it |
//! | `session.rs` | One connection: registration, and the runtime's list |
//! | `calls.rs`, `backlog.rs` | Each other call's way to the engine and back |
//! | `reading.rs`, `volumes.rs`, `gpus.rs`, `load.rs`, `node_files.rs` | What a container's spec claims |
//! | `runtime.rs` | What the runtime can do, and whether it is set up to fail closed |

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

use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tracing::warn;

use self::backlog::Backlog;
pub use self::calls::Calls;
use self::session::Session;
use crate::pods::Gate;
use crate::util::text::reason;

#[allow(clippy::all, reason = "generated")]
mod api {
    include!(concat!(env!("OUT_DIR"), "/nri.rs"));
}

/// Containers pass ungated meanwhile, and a try costs one system call, so the longest is short.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// After a runtime has turned the plugin down. Each registration holds up its containers.
const LONGEST_PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(10);

/// Keeps the plugin connected. Never returns.
pub async fn serve<T>(calls: Calls) -> T {
    let backlog = Backlog::start();
    let (mut pause, mut last) = (FIRST_PAUSE, String::new());
    loop {
        let (path, mut longest) = (&calls.config.nri_socket.0.0, LONGEST_PAUSE);
        let cause = match UnixStream::connect(path).await {
            Ok(socket) => {
                let mut session = Session::new(socket, calls.clone(), backlog.clone());
                let Err(cause) = session.run().await;
                match session.was_synchronised() {
                    true => pause = FIRST_PAUSE,
                    false => longest = LONGEST_PAUSE_AFTER_REFUSAL,
                }
                cause
            }
            Err(error) => {
                format!(
                    "cannot connect to {}: {}; is NRI turned on?",
                    path.display(),
                    reason(&error)
                )
            }
        };
        if cause != last {
            warn!("the gate is down: {cause}");
            last.clone_from(&cause);
        }
        let (engine, (is_noted, noted)) = (calls.engine.clone(), oneshot::channel());
        let note = async move {
            let _ = is_noted.send(engine.with_pods(|pods, _| pods.gate = Gate::Down(cause)).await);
        };
        backlog.push(note).await;
        // Connecting to an engine that hangs would only fill the backlog again.
        let _ = noted.await;
        tokio::time::sleep(pause.min(longest)).await;
        pause = (pause * 2).min(longest);
    }
}
