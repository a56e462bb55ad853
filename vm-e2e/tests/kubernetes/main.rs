//! The chart on a real kubelet and containerd. `make test` runs the tests with `core_` in their names.

mod absence;
mod across_nodes;
mod across_nodes_steering;
mod chart;
mod devices;
mod dra;
mod handover;
mod kubectl;
mod lifecycle;
mod load;
mod manage;
mod manage_devices;
mod overload;
mod scene;
mod sharing;
mod stuck;
mod volumes;
