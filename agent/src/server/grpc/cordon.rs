//! `Cordon`: root takes CPUs and devices out of service, or puts them back.

use std::collections::BTreeMap;
use std::path::Path;

use holdover_api::v1;
use resource_manager::{Cordons, CpuSet, Device};
use tonic::Code;
use tracing::warn;

use super::error::{Result, invalid, not_found, refuse, reject};
use super::peer::Peer;
use super::{Service, submit};
use crate::devices::{Classes, Inventory};
use crate::engine::Cordon;
use crate::linux::paths::Target;
use crate::state::cordons;
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::text::list;

const MAX_REASON_CHARS: usize = 256;

impl Service {
    /// Changes nothing unless all of it is stored.
    pub(super) async fn change_cordons(
        self,
        peer: Peer,
        v1::CordonRequest { resources, reason }: v1::CordonRequest,
    ) -> Result<v1::CordonResponse> {
        let reason = reason.map(|text| text.trim().to_owned());
        if reason
            .as_ref()
            .is_some_and(|text| !(1..=MAX_REASON_CHARS).contains(&text.chars().count()))
        {
            reject!("give a reason of 1 to {MAX_REASON_CHARS} characters; every user is shown it");
        }
        let Some(inventory) = self.scanner.classes.get().inventory().await else {
            reject!("listing this node's devices hangs; see holdover doctor")
        };
        let dir = self.cordons_dir.lock().await;
        let node = self.query(|engine| engine.ledger().node().clone()).await?;
        let (pool, mut all) = (&node.pool | &node.isolated_pool, node.cordons);
        for word in resources.iter().map(|word| word.trim()) {
            let Named { cpus, devices } = Named::resolve(word, &peer, &inventory, &all).await?;
            if reason.is_some() && !cpus.is_subset(&pool) {
                let outside = &cpus - &pool;
                reject!(
                    "CPU {outside} is in no pool, so no job is granted it; choose from {pool:?}"
                );
            }
            let were_cordoned = set(&mut all.cpus, cpus.iter(), reason.as_ref())
                + set(&mut all.devices, devices, reason.as_ref());
            if reason.is_none() && were_cordoned == 0 {
                reject!("{word} is not cordoned; see holdover status");
            }
        }
        store(&dir, all.clone()).await?;
        match reason {
            Some(reason) => warn!("{} is cordoned: {reason}", list(&resources)),
            None => warn!("{} is back in service", list(&resources)),
        }
        let cordons = shown(&all);
        self.send(Cordon(all)).await?;
        Ok(v1::CordonResponse { cordons })
    }
}

/// What one word of a request stands for.
#[derive(Default)]
struct Named {
    cpus: CpuSet,
    devices: Vec<String>,
}

impl Named {
    async fn resolve(
        word: &str,
        peer: &Peer,
        inventory: &Inventory,
        cordons: &Cordons,
    ) -> Result<Self> {
        // A bare number could as well mean a GPU.
        if let Some(list) = word.to_lowercase().strip_prefix("cpu:") {
            return Ok(Self { cpus: list.parse().map_err(invalid)?, ..Self::default() });
        }
        // A device that has left the node can be put back too.
        let devices = match cordons.devices.keys().find(|id| id.eq_ignore_ascii_case(word)) {
            Some(id) => vec![id.clone()],
            None => member_ids(peer, inventory, word).await?,
        };
        Ok(Self { devices, ..Self::default() })
    }
}

/// Gives each key the reason, or takes its reason away. Returns how many had one.
fn set<K: Ord>(
    all: &mut BTreeMap<K, String>,
    keys: impl IntoIterator<Item = K>,
    reason: Option<&String>,
) -> usize {
    let replace = |key| match reason {
        Some(reason) => all.insert(key, reason.clone()),
        None => all.remove(&key),
    };
    keys.into_iter().filter_map(replace).count()
}

async fn store(dir: &Path, all: Cordons) -> Result<()> {
    let failed = |cause| {
        refuse(Code::FailedPrecondition, format!("{cause}; check that disk, and try again"))
    };
    let path = dir.to_owned();
    run_with_deadline(Kind::Cordons, "", move || cordons::save(&path, &all))
        .await
        .map_err(|_| failed(format!("{} does not answer", dir.display())))?
        .map_err(|error| failed(error.to_string()))
}

/// Of each member that a path or a name leads to. Classes can know one device by different ids.
async fn member_ids(peer: &Peer, inventory: &Inventory, word: &str) -> Result<Vec<String>> {
    let device = if word.starts_with('/') {
        match submit::resolve(peer, vec![word.to_owned()]).await?.pop() {
            Some(Target::Device(device)) => Some(device),
            _ => None,
        }
    } else {
        Classes::named(inventory, word).cloned()
    };
    let is_it =
        |member: &&Device| device.as_ref().is_some_and(|device| device.conflicts_with(member));
    let ids = Vec::from_iter(
        inventory.values().flatten().filter(is_it).map(|member| member.id().to_owned()),
    );
    if ids.is_empty() {
        return Err(not_found(format!(
            "{word} is no member of a class; see holdover status, and write CPUs as cpu:LIST"
        )));
    }
    Ok(ids)
}

/// CPUs with the same reason are one entry.
pub fn shown(cordons: &Cordons) -> Vec<v1::Cordon> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    cordons.cpus.iter().for_each(|(cpu, reason)| by_reason.entry(reason).or_default().push(*cpu));
    let cpus = by_reason
        .into_iter()
        .map(|(reason, cpus)| (format!("cpu:{}", CpuSet::from_iter(cpus)), reason));
    let devices = cordons.devices.iter().map(|(id, reason)| (id.clone(), reason));
    cpus.chain(devices)
        .map(|(resource, reason)| v1::Cordon { resource, reason: reason.clone() })
        .collect()
}
