//! Device classes: the built-in ones and the configured ones, their members and their policies.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use resource_manager::{Class, ClassName, Device};

use super::{Inventory, reset_command};
use crate::config::{ClassKey, DeviceClass, Foreign, Parsed, Reset};
use crate::linux::devices;
use crate::linux::discovery::Builtin;
use crate::util::deadline::{Kind, run_with_deadline};

pub struct Classes(BTreeMap<ClassName, DeviceClass>);

impl Classes {
    pub fn new(configured: BTreeMap<Parsed<ClassKey>, DeviceClass>) -> Self {
        let builtin =
            Builtin::ALL.map(|it| (ClassName(it.name().to_owned()), DeviceClass::default()));
        let configured = configured.into_iter().map(|(name, class)| (name.0.0, class));
        Self(builtin.into_iter().chain(configured).collect())
    }

    /// What the ledger needs to know of them.
    pub fn limits(&self) -> BTreeMap<ClassName, Class> {
        let limit = |class: &DeviceClass| {
            let literal = globs(class).all(|glob| !glob.contains(['*', '?', '[']));
            let listed = Some(class.paths.len()).filter(|len| literal && *len > 0);
            Class {
                max: class.max.map(NonZeroUsize::get).or(listed),
                per_user: class.per_user.map(NonZeroUsize::get),
            }
        };
        self.0.iter().map(|(name, class)| (name.clone(), limit(class))).collect()
    }

    /// The classes that are offered to the kubelet, each with its resource's name.
    pub fn resources(&self) -> impl Iterator<Item = (&ClassName, &str)> {
        self.0
            .iter()
            .filter_map(|(name, class)| Some((name, class.resource.as_ref()?.0.0.as_str())))
    }

    /// Whether a class is worth showing when it has no members.
    pub fn is_configured(&self, name: &ClassName) -> bool {
        self.0.get(name).is_some_and(|class| *class != DeviceClass::default())
    }

    /// The directories in which members appear.
    pub fn directories(&self) -> BTreeSet<PathBuf> {
        let parents = self.0.values().flat_map(globs).filter_map(|glob| Path::new(glob).parent());
        parents.chain(Builtin::ALL.map(Builtin::directory)).map(Path::to_owned).collect()
    }

    /// The members of each class, unless looking hangs.
    pub async fn inventory(self: &Arc<Self>) -> Option<Inventory> {
        let this = self.clone();
        run_with_deadline(Kind::Scan, "inventory", move || this.list()).await.ok()
    }

    /// Can block.
    pub fn list(&self) -> Inventory {
        let discovered = Builtin::discover();
        let members = |(name, class): (&ClassName, &DeviceClass)| {
            let mut members = Vec::<Device>::new();
            let own = discovered
                .iter()
                .filter(|(kind, _)| kind.name() == name.0 && class.paths.is_empty());
            // A glob may name one node of a device that has more.
            let whole = |part: Device| {
                let known = discovered.iter().find(|(_, whole)| whole.conflicts_with(&part));
                known.map_or(part.clone(), |(_, whole)| Device { path: part.path, ..whole.clone() })
            };
            for found in own
                .map(|it| it.1.clone())
                .chain(devices::matching(globs(class)).into_iter().map(whole))
            {
                if !members.iter().any(|known| known.conflicts_with(&found)) {
                    members.push(found);
                }
            }
            (name.clone(), members)
        };
        self.0.iter().map(members).collect()
    }

    /// Each member that is, or is part of, `device`, with its class.
    fn homes<'a>(
        &'a self,
        inventory: &'a Inventory,
        device: &Device,
    ) -> impl Iterator<Item = (&'a Device, &'a DeviceClass)> {
        let members = self.0.iter().flat_map(|(name, class)| {
            inventory.get(name).into_iter().flatten().map(move |it| (it, class))
        });
        members.filter(|(member, _)| member.conflicts_with(device))
    }

    /// The strictest that any of the device's classes has set.
    pub fn foreign(&self, inventory: &Inventory, device: &Device) -> Foreign {
        let policies =
            self.homes(inventory, device).filter_map(|(_, class)| class.foreign.as_ref());
        policies.map(|policy| policy.0).min().unwrap_or_default()
    }

    /// The members that are reset when `device` is granted.
    pub fn reset_with<'a>(
        &'a self,
        inventory: &'a Inventory,
        device: &Device,
    ) -> impl Iterator<Item = &'a Device> {
        self.homes(inventory, device).filter(|(_, class)| class.reset.is_some()).map(|it| it.0)
    }

    pub fn reset(&self, class: &ClassName) -> Option<&Reset> {
        self.0.get(class)?.reset.as_ref()
    }

    /// Each reset command that is not there to be run.
    pub fn caveats(&self) -> Vec<String> {
        let missing = |(name, class): (&ClassName, &DeviceClass)| {
            let program =
                class.reset.as_ref()?.command.0.first().filter(|it| !reset_command::exists(it))?;
            Some(format!(
                "the reset program of class {name}, {program}, was not found at start: its devices cannot be granted without it"
            ))
        };
        self.0.iter().filter_map(missing).collect()
    }

    /// A device named by one of its nodes, with all the others.
    pub fn complete(&self, inventory: &Inventory, part: Device) -> Device {
        // A partition stays one, unless a reset of its disk would take the other partitions with it.
        let whole = |(member, class): &(&Device, &DeviceClass)| {
            member.nodes.is_superset(&part.nodes)
                && (part.within.is_none() || class.reset.is_some())
        };
        match self.homes(inventory, &part.clone()).find(whole) {
            Some((member, _)) => Device { path: part.path, ..member.clone() },
            None => part,
        }
    }

    /// The member with this UUID, PCI address or other name.
    pub fn named<'a>(inventory: &'a Inventory, name: &str) -> Option<&'a Device> {
        inventory
            .values()
            .flatten()
            .find(|it| it.names.iter().any(|own| own.eq_ignore_ascii_case(name)))
    }
}

fn globs(class: &DeviceClass) -> impl Iterator<Item = &str> {
    class.paths.iter().map(|glob| glob.0.0.as_str())
}
