//! What `holdover agent --kubernetes` runs first: a small process that has the connection to the runtime.
//! The agent is its child, so no death or hang of the agent's opens the gate.

mod child;
mod peers;

use std::path::PathBuf;
use std::pin::pin;

use resource_manager::pods::Mode;
use tracing::{info, warn};

use self::child::Keeper;
use self::peers::Peers;
pub use self::peers::{Owner, SOCKET, owner};
use super::{AgentArgs, Paths, bpf, stopped};
use crate::config::Config;
use crate::kubernetes::nri::Link;
use crate::kubernetes::nri::relay::{Connection, Fallback, Relay, handover};
use crate::util::failure::{Failure, Result};
use crate::util::text::reason;

/// Why a supervisor lets go of the connection.
enum End {
    /// This other supervisor has asked for it.
    Replaced(Link),
    Stopped,
    Failed(Failure),
}

pub async fn run(
    mode: Mode,
    args: AgentArgs,
    socket: Option<PathBuf>,
    mut config: Config,
) -> Result {
    let mut stopped = pin!(stopped()?);
    if mode == Mode::Observe {
        config.only_observe();
    }
    let Paths { socket, state_dir, root_name, .. } = Paths::new(&args.node, socket, &mut config);
    let address = args.node.metrics_address.or(config.metrics_address.map(|address| address.0));
    let (peers, mut keeper) = (Peers::in_dir(&state_dir), Keeper::new(socket, address)?);
    let relay = Relay::new(Fallback { mode, config: config.kubernetes, state_dir });
    let (mut predecessor, mut connection) = peers.take_over().await;
    loop {
        let own = async {
            let end = tokio::select! {
                failure = keeper.run(&relay, predecessor.as_mut()) => End::Failed(failure),
                successor = async { relay.first_try().await; peers.successor().await } => {
                    successor.map_or_else(End::Failed, End::Replaced)
                }
                () = &mut stopped => End::Stopped,
            };
            keeper.stop().await;
            end
        };
        let end;
        (end, connection) = relay.serve(connection, own).await;
        let mut successor = match end {
            End::Replaced(successor) => successor,
            End::Failed(failure) => {
                hand_back(predecessor, connection).await;
                return Err(failure);
            }
            End::Stopped => {
                // With nobody to take over, this is an uninstall.
                if !hand_back(predecessor, connection).await {
                    bpf::pins(&root_name)
                        .fence
                        .as_deref()
                        .into_iter()
                        .for_each(holdover_ebpf::unpin);
                }
                return Ok(());
            }
        };
        if let Err(error) = handover::send(&mut successor, connection.as_ref()).await {
            warn!("cannot hand over to another supervisor: {}", reason(&error));
            continue;
        }
        drop(connection);
        // If it exited, the kubelet would start it again, and it would take the connection back.
        info!("another supervisor has taken over; this one stands by until it is stopped");
        connection = tokio::select! {
            biased;
            () = &mut stopped => return Ok(()),
            returned = handover::receive(&mut successor) => match returned {
                Ok(connection) => connection,
                Err(_) => {
                    let taken;
                    (predecessor, taken) = peers.take_over().await;
                    taken
                }
            },
        };
        info!("the other supervisor has gone, so this one goes on");
    }
}

/// Returns whether an earlier supervisor was still standing by.
async fn hand_back(predecessor: Option<Link>, connection: Option<Connection>) -> bool {
    let Some(mut link) = predecessor else { return false };
    handover::send(&mut link, connection.as_ref()).await.is_ok()
}
