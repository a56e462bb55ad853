//! The gRPC API. Its messages are also the command line's JSON.

mod abandon;
mod acquire;
mod advice;
mod bystanders;
mod connection;
mod history;
mod limits;
mod listener;
mod looks;
mod peer;
mod refusal;
mod server;
mod service;
mod submit;
mod view;
mod why;

pub use limits::{DESCRIPTORS, Limits};
pub use listener::Listener;
pub use service::Service;
pub use submit::Terms;
