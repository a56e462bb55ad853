//! The cap on the hard taint. A node carries that only while it holds one of a fixed number of Leases.

use kube::ResourceExt;
use kube::api::PostParams;

use super::client::{Error, request};
use super::objects::{self, Kind, Objects, holder};

pub struct TaintSlot<'a> {
    objects: &'a Objects,
    slots: u16,
    /// At first it may be, from an earlier agent.
    may_be_held: bool,
}

impl<'a> TaintSlot<'a> {
    pub fn new(objects: &'a Objects, slots: u16) -> Self {
        Self { objects, slots, may_be_held: true }
    }

    /// Returns whether the node has a slot now.
    pub async fn acquire(&mut self) -> Result<bool, Error> {
        self.may_be_held = true;
        let Objects { leases, node, .. } = self.objects;
        let taken = objects::list(leases, &Kind::Taint.selector()).await?;
        let names: Vec<_> = (0..self.slots).map(|slot| format!("taint-{slot}")).collect();
        if taken.iter().any(|lease| holder(lease) == node && names.contains(&lease.name_any())) {
            return Ok(true);
        }
        for name in
            names.into_iter().filter(|name| taken.iter().all(|lease| lease.name_any() != *name))
        {
            let lease = self.objects.lease(Kind::Taint, name)?;
            match request(leases.create(&PostParams::default(), &lease)).await {
                Err(error) if error.is_conflict() => {}
                created => return created.map(|_| true),
            }
        }
        Ok(false)
    }

    pub async fn release(&mut self) -> Result<(), Error> {
        if self.may_be_held {
            let selector = format!("{},{}", Kind::Taint.selector(), self.objects.selector());
            for lease in objects::list(&self.objects.leases, &selector).await? {
                objects::delete(&self.objects.leases, &lease).await?;
            }
        }
        self.may_be_held = false;
        Ok(())
    }
}
