//! A client for holdover's node agent: the gRPC messages ([`v1`]), a connection to the agent's
//! Unix socket ([`Client`]), and the text that the `holdover` command prints ([`render`]).
//! Serialised with serde, the messages are that command's JSON.
//!
//! ```no_run
//! # async fn example() -> Result<(), holdover_api::Error> {
//! use holdover_api::{Client, DEFAULT_SOCKET, render};
//!
//! let status = Client::new(DEFAULT_SOCKET).status().await?;
//! let screen = render::Screen::new(80, false);
//! let lines = render::status(&screen, &status, render::Listing::default(), |uid| uid.to_string());
//! print!("{}", screen.text(&lines));
//! # Ok(()) }
//! ```

mod client;
mod error;
mod messages;
mod named;
pub mod render;
pub mod text;
pub mod units;

pub use self::client::{Api, BACKOFF, Client, DEFAULT_SOCKET};
pub use self::error::Error;
pub use self::named::Named;

/// The code generated from `proto/holdover/v1/holdover.proto`.
#[allow(clippy::all, reason = "generated")]
pub mod v1 {
    tonic::include_proto!("holdover.v1");
}
