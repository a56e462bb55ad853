//! Pods.

pub mod apiserver;
pub mod device_plugin;
pub mod kubelet;
pub mod nri;
