//! Pods: the I/O around `resource_manager::pods`, which makes every decision.
//!
//! | Module | Job |
//! | --- | --- |
//! | `pods`, `host` | Pods as a kind of workload, and the kernel as the pod policy sees it |
//! | `nri` | The runtime's calls |
//! | `apiserver` | The pod watch, and what is written to pods and to the node |
//! | `kubelet` | The kubelet's checkpoints |
//! | `device_plugin` | Offers device classes to the kubelet |
//! | `health` | What is wrong with any of those connections |

pub mod apiserver;
pub mod device_plugin;
mod health;
mod host;
pub mod kubelet;
pub mod nri;
mod pods;

pub use health::{Gate, Health};
pub use host::NodeHost;
pub use pods::{IsReady, Pods};
