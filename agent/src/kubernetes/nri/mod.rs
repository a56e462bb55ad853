//! The NRI plugin: the gate through which the container runtime asks before it creates a container.
//!
//! The supervisor's process has the connection, in `relay`, and passes each call over a `link` to the agent's.
//! There it goes through `session` to `calls`, which has `reading` make a spec for the engine.

mod backlog;
mod calls;
mod cri;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod gpus;
mod link;
mod load;
mod reading;
pub mod relay;
mod reply;
mod runtime;
mod session;
mod volumes;
mod wire;

use resource_manager::{DeviceKind, DeviceNode};

pub use self::calls::Calls;
pub use self::link::Link;
pub use self::session::serve;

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
