//! The package, under a real systemd and a real Slurm. They run inside the machine, one at a time.

mod machine;
mod package;
mod service;
mod shared_server;
mod slurm;
