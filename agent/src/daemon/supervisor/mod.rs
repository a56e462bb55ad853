//! What `holdover agent --kubernetes` runs first: a small process that has the connection to the runtime.
//! The agent is its child, so no death or hang of the agent's opens the gate.

mod child;
mod first_connection;
mod peers;
pub mod readiness;

use std::cell::Cell;
use std::future::pending;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::OptionFuture;
use resource_manager::pods::Mode;
use tracing::{info, warn};

use self::child::Keeper;
pub use self::peers::Peers;
use self::readiness::Readiness;
use super::args::node_name;
use super::pools::{Flags, Pools};
use super::{AgentArgs, Paths, kubernetes, stopped};
use crate::config::Config;
use crate::kubernetes::nri::Link;
use crate::kubernetes::nri::relay::{Connection, Fallback, NOT_CONNECTED, Relay, handover};
use crate::linux::process::Process;
use crate::util::failure::Result;
use crate::util::text::reason;

/// The pod stays ready through a restart of the agent that takes no longer.
const BRIEF_ABSENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Role {
    Owner,
    /// It answers the runtime beside an agent that has no supervisor, and cannot start its own until that has gone.
    Beside,
    StandingBy,
}

/// Why a supervisor lets go of the connection.
enum End {
    /// This other supervisor has asked for it.
    Replaced(Link),
    /// By a signal, or for good by a failure.
    Stopped(Result),
}

struct Supervisor {
    relay: Relay,
    peers: Peers,
    /// The agent's.
    socket: PathBuf,
    role: Cell<Role>,
}

pub async fn run(
    mode: Mode,
    args: AgentArgs,
    socket: Option<PathBuf>,
    mut config: Config,
) -> Result {
    if mode == Mode::Observe {
        config.only_observe();
    }
    // A mistake that shows without the agent's locks is found before a predecessor is disturbed.
    kubernetes::check(mode, &config.kubernetes)?;
    Pools::new(&Flags { cpu_pool: args.cpu_pool, mode: Some(mode) }, &mut config)?;
    let Paths { socket, state_dir, .. } = Paths::new(&args.node, socket, &mut config);
    let keeper =
        Keeper::new(args.node.metrics_address.or(config.metrics_address.map(|address| address.0)))?;
    let peers = Peers::in_dir(&state_dir);
    let node = node_name(args.node.node_name)?;
    let relay = Relay::new(Fallback { mode, config: config.kubernetes, state_dir });
    let supervisor = Supervisor { relay, peers, socket, role: Cell::new(Role::Owner) };
    tokio::select! {
        outcome = supervisor.run(keeper, &node) => outcome,
        never = readiness::serve(|| supervisor.readiness()) => never,
    }
}

impl Supervisor {
    async fn run(&self, keeper: Keeper, node: &str) -> Result {
        let stopped = stopped()?;
        let (predecessor, connection) = self.peers.take_over().await;
        let Fallback { mode, config, state_dir } = &self.relay.fallback;
        let is_optional = connection.is_none() && !config.fail_closed;
        let other = if is_optional { self.other_agent().await } else { None };
        let is_needed = || *mode != Mode::Observe && first_connection::has_guarded(state_dir);
        let can_wait = is_optional && (other.is_some() || !is_needed());
        if can_wait {
            self.relay.postpone(NOT_CONNECTED.to_owned());
        }
        let wait = async {
            tokio::select! {
                () = first_connection::until_harmless(&self.relay, node) => {}
                Some(()) = OptionFuture::from(other.as_ref().map(Process::exited)) => {}
            }
            self.relay.resume();
            pending().await
        };
        tokio::select! {
            outcome = self.serve(keeper, predecessor, connection, stopped) => outcome,
            never = wait, if can_wait => never,
        }
    }

    async fn serve(
        &self,
        mut keeper: Keeper,
        mut predecessor: Option<Link>,
        mut connection: Option<Connection>,
        stopped: impl Future<Output = ()>,
    ) -> Result {
        let mut stopped = pin!(stopped);
        loop {
            let own = async {
                let end = tokio::select! {
                    failure = async {
                        self.outlast_other_agent().await;
                        keeper.run(&self.relay, predecessor.as_mut()).await
                    } => End::Stopped(Err(failure)),
                    successor = self.peers.successor() => successor.map_or_else(|failure| End::Stopped(Err(failure)), End::Replaced),
                    () = &mut stopped => End::Stopped(Ok(())),
                };
                keeper.stop().await;
                end
            };
            let end;
            (end, connection) = self.relay.serve(connection, own).await;
            let mut successor = match end {
                End::Replaced(successor) => successor,
                End::Stopped(outcome) => {
                    hand_back(predecessor, connection).await;
                    return outcome;
                }
            };
            if let Err(error) = handover::send(&mut successor, connection.as_ref()).await {
                warn!("cannot hand over to another supervisor: {}", reason(&error));
                continue;
            }
            drop(connection);
            // If it exited, the kubelet would start it again, and it would take the connection back.
            info!("another supervisor has taken over; this one stands by until it is stopped");
            self.role.set(Role::StandingBy);
            connection = tokio::select! {
                biased;
                () = &mut stopped => return Ok(()),
                returned = self.peers.stand_by(&mut successor) => returned,
            };
            info!("the other supervisor has gone, so this one goes on");
        }
    }

    async fn other_agent(&self) -> Option<Process> {
        let peer = tokio::net::UnixStream::connect(&self.socket).await.ok()?.peer_cred().ok()?;
        Process::open(peer.pid()?.cast_unsigned()).ok()
    }

    /// An agent that has no supervisor cannot hand over. It has the locks and the port until it exits.
    async fn outlast_other_agent(&self) {
        if let Some(other) = self.other_agent().await {
            warn!(
                "another agent, pid {}, is running; this one starts when that has stopped",
                other.pid()
            );
            self.role.set(Role::Beside);
            other.exited().await;
        }
        self.role.set(Role::Owner);
    }

    fn readiness(&self) -> Readiness {
        match self.role.get() {
            Role::StandingBy => Readiness::StandingBy,
            _ if !self.relay.is_connected() => Readiness::NotReady,
            Role::Beside if !self.relay.is_overdue() => Readiness::Ready,
            _ if self.relay.absence().is_some_and(|span| span < BRIEF_ABSENCE) => Readiness::Ready,
            _ => Readiness::NotReady,
        }
    }
}

/// To an earlier supervisor, if that is still standing by.
async fn hand_back(predecessor: Option<Link>, connection: Option<Connection>) {
    if let Some(mut link) = predecessor {
        let _ = handover::send(&mut link, connection.as_ref()).await;
    }
}
