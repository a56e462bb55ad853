//! The chart on a real kubelet and containerd. `make test` runs the tests with `core_` in their names.

mod absence;
mod across_nodes;
mod chart;
mod devices;
mod handover;
mod lifecycle;
mod load;
mod manage;
mod manage_devices;
mod overload;
mod scene;
mod sharing;
mod stuck;
mod volumes;
