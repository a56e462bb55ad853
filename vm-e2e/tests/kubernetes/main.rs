//! The chart on a real kubelet and runtime. `make test` runs the tests with `core_` in their names.

mod absence;
mod across_nodes;
mod across_nodes_steering;
mod chart;
mod churn;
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
mod static_pods;
mod stuck;
mod supervisor;
mod volumes;
