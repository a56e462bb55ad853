//! The flags of `holdover agent`.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use resource_manager::CpuSet;
use resource_manager::pods::Mode;

use crate::linux::cgroups::RootName;
use crate::linux::host_name;
use crate::util::Output;

// Where an agent keeps things, and what it is called.
#[derive(Args)]
pub struct NodeArgs {
    /// A TOML file; flags override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where holds are stored [default: /run/holdover/state]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// The cgroup under which jobs run [default: holdover]
    #[arg(long, value_name = "NAME")]
    pub cgroup_root: Option<RootName>,
    /// This node's name in Kubernetes [default, for the agent: the host's name]
    #[arg(long, value_name = "NAME", value_parser = parse_node_name)]
    pub node_name: Option<String>,
    /// Where to serve /metrics, /healthz and /readyz [default: nowhere]
    #[arg(long, value_name = "IP:PORT")]
    pub metrics_address: Option<SocketAddr>,
}

#[derive(Args)]
pub struct AgentArgs {
    #[command(flatten)]
    pub node: NodeArgs,
    /// The CPUs that jobs may have exclusively [default: all but the lowest core]
    #[arg(long, value_name = "LIST")]
    pub cpu_pool: Option<CpuSet>,
    /// Guard this node's pods too
    #[arg(long, value_name = "MODE", ignore_case = true, value_parser = mode_parser())]
    pub kubernetes: Option<Mode>,
    /// How to write the log, which goes to stderr [default: text, or what -o says]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub log_format: Option<Output>,
    /// A supervisor is at the other end of stdin, and has restarted the agent this many times
    #[arg(long, hide = true, requires = "kubernetes", value_name = "RESTARTS")]
    pub supervised: Option<u64>,
}

fn mode_parser() -> impl TypedValueParser<Value = Mode> {
    const MODES: [(Mode, &str); 3] = [
        (Mode::Observe, "Change nothing, and count the overlaps that `guard` would stop"),
        (Mode::Guard, "Make a pod wait while another is still on what the kubelet gave it"),
        (
            Mode::Manage,
            "The same, and choose exclusive CPUs in place of the kubelet, from those that are really free",
        ),
    ];
    let values = MODES.map(|(mode, help)| PossibleValue::new(mode.name()).help(help));
    PossibleValuesParser::new(values).try_map(|name| {
        let mut modes = MODES.into_iter().map(|(mode, _)| mode);
        modes.find(|mode| mode.name().eq_ignore_ascii_case(&name)).ok_or("no such mode")
    })
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} cannot name a node; give the name that kubectl get nodes shows")]
pub struct BadNodeName(String);

/// The host's name, unless one is given.
pub fn node_name(given: Option<String>) -> crate::util::failure::Result<String> {
    given.map_or_else(|| Ok(parse_node_name(&host_name()?)?), Ok)
}

fn parse_node_name(text: &str) -> Result<String, BadNodeName> {
    let name = text.trim().to_lowercase();
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    if is_plain && (1..=253).contains(&name.len()) {
        Ok(name)
    } else {
        Err(BadNodeName(text.into()))
    }
}
