//! Pods: the I/O around `resource_manager::pods`, which makes every decision.

pub mod apiserver;
pub mod device_plugin;
mod fence;
mod health;
mod host;
pub mod kubelet;
pub mod nri;
mod pods;
mod static_pods;

pub use health::{Gate, Health};
pub use host::NodeHost;
pub use pods::{IsReady, Pods};
pub use static_pods::StaticPods;
