//! Device classes: the built-in ones and the configured ones, their members and their policies.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use resource_manager::{Class, ClassName, Device};

use super::{Inventory, reset_command};
use crate::config::{ClassKey, DeviceClass, Foreign, Reset, Runtimes};
use crate::linux::devices;
use crate::linux::discovery::Builtin;
use crate::util::deadline::{Kind, run_with_deadline};

pub struct Classes(BTreeMap<ClassName, DeviceClass>);

impl Classes {
    pub fn new(configured: BTreeMap<ClassKey, DeviceClass>) -> Self {
        let builtin = Builtin::ALL.map(|kind| (ClassName(kind.name().into()), Default::default()));
        let configured = configured.into_iter().map(|(name, class)| (name.0, class));
        Self(builtin.into_iter().chain(configured).collect())
    }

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

    /// The classes that limit how long jobs run.
    pub fn runtimes(&self) -> impl Iterator<Item = (&ClassName, Runtimes)> {
        let of = |class: &DeviceClass| Runtimes {
            default: class.default_runtime,
            max: class.max_runtime,
        };
        self.0
            .iter()
            .map(move |(name, class)| (name, of(class)))
            .filter(|(_, own)| *own != Runtimes::default())
    }

    /// The classes that are offered to the kubelet, each with its resource's name.
    pub fn resources(&self) -> impl Iterator<Item = (&ClassName, &str)> {
        self.0.iter().filter_map(|(name, class)| Some((name, &*class.resource.as_ref()?.0)))
    }

    /// Whether a class is worth showing when it has no members.
    pub fn is_configured(&self, name: &ClassName) -> bool {
        self.0.get(name).is_some_and(|class| *class != DeviceClass::default())
    }

    pub fn directories(&self) -> BTreeSet<PathBuf> {
        let parents = self.0.values().flat_map(globs).filter_map(|glob| Path::new(glob).parent());
        parents.chain(Builtin::ALL.map(Builtin::directory)).map(Path::to_owned).collect()
    }

    /// The members of each class, unless listing them hangs.
    pub async fn inventory(self: &Arc<Self>) -> Option<Inventory> {
        let this = self.clone();
        run_with_deadline(Kind::Scan, "inventory", move || this.list()).await.ok()
    }

    /// Can block.
    pub fn list(&self) -> Inventory {
        let discovered = Builtin::discover();
        // A glob may name one node of a device that has more.
        let whole =
            |part: Device| match discovered.iter().find(|(_, all)| all.conflicts_with(&part)) {
                Some((_, whole)) => Device { path: part.path, ..whole.clone() },
                None => part,
            };
        let mut inventory = Inventory::new();
        for (name, class) in &self.0 {
            let own = discovered.iter().filter(|(kind, _)| kind.name() == name.0);
            let found: Vec<_> = if class.paths.is_empty() {
                own.map(|(_, device)| device.clone()).collect()
            } else {
                devices::matching(globs(class)).into_iter().map(whole).collect()
            };
            let members = inventory.entry(name.clone()).or_default();
            for device in found {
                if !members.iter().any(|member| member.conflicts_with(&device)) {
                    members.push(device);
                }
            }
        }
        inventory
    }

    /// Each member that is, or is part of, `device`, with its class.
    fn overlapping<'a>(
        &'a self,
        inventory: &'a Inventory,
        device: &Device,
    ) -> Vec<(&'a Device, &'a DeviceClass)> {
        let members = self.0.iter().flat_map(|(name, class)| {
            inventory.get(name).into_iter().flatten().map(move |member| (member, class))
        });
        members.filter(|(member, _)| member.conflicts_with(device)).collect()
    }

    /// The strictest `foreign` policy that any of the device's classes has set.
    pub fn foreign(&self, inventory: &Inventory, device: &Device) -> Foreign {
        let classes = self.overlapping(inventory, device).into_iter();
        classes.filter_map(|(_, class)| class.foreign).min().unwrap_or_default()
    }

    /// The members that are reset when `device` is granted.
    pub fn reset_with<'a>(&'a self, inventory: &'a Inventory, device: &Device) -> Vec<&'a Device> {
        let members = self.overlapping(inventory, device).into_iter();
        members.filter(|(_, class)| class.reset.is_some()).map(|(member, _)| member).collect()
    }

    pub fn reset(&self, class: &ClassName) -> Option<&Reset> {
        self.0.get(class)?.reset.as_ref()
    }

    /// A caveat for each reset program that does not exist.
    pub fn caveats(&self) -> Vec<String> {
        let missing = |(name, class): (&ClassName, &DeviceClass)| {
            let program = class.reset.as_ref()?.command.0.first();
            let program = program.filter(|program| !reset_command::exists(program))?;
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
        match self.overlapping(inventory, &part).into_iter().find(whole) {
            Some((member, _)) => Device { path: part.path, ..member.clone() },
            None => part,
        }
    }

    /// The member with this UUID, PCI address or other name.
    pub fn named<'a>(inventory: &'a Inventory, name: &str) -> Option<&'a Device> {
        let mut members = inventory.values().flatten();
        members.find(|member| member.names.iter().any(|own| own.eq_ignore_ascii_case(name)))
    }
}

fn globs(class: &DeviceClass) -> impl Iterator<Item = &str> {
    class.paths.iter().map(|glob| glob.0.as_str())
}
