//! The answers to `status` and `why`, from the engine and from the kernel.

use holdover_api::v1;
use holdover_api::v1::why_request::Subject;
use resource_manager::pods::Mode;
use resource_manager::{DeviceState, Grant};
use tonic::Status;

use super::error::invalid;
use super::peer::Peer;
use super::{Service, advice, bystanders, submit, view, why};
use crate::devices::{Inventory, Scanner};
use crate::engine::Engine;
use crate::explain;
use crate::explain::Viewer;
use crate::linux::paths::Target;

/// The most holds for which one `why` looks for bystanders.
const MAX_SEARCHED: usize = 4;

impl Service {
    /// All of the status but the classes and the holds' blockers, which take a look at devices and processes.
    pub async fn snapshot(
        &self,
        viewer: Viewer,
    ) -> Result<(v1::StatusResponse, Vec<view::Sketch>), Status> {
        let Scanner { users, resets, .. } = &*self.scanner;
        let (caveats, is_from_probes) = users.caveats().await;
        let files = if is_from_probes { v1::Source::Ebpf } else { v1::Source::Procfs };
        let config =
            self.config.as_ref().filter(|_| viewer.is_root()).map(|it| it.display().to_string());
        let snapshot = move |engine: &Engine| {
            let holds = engine.ledger().holds().into_iter();
            let mut sketches: Vec<_> =
                holds.map(|hold| view::sketch(engine, &viewer, hold)).collect();
            view::number(engine, &mut sketches);
            (v1::StatusResponse { config, ..view::node(engine, files) }, sketches)
        };
        let (mut status, sketches) = self.query(snapshot).await?;
        status.policy = self.settings.get().policy.default.to_string();
        status.enforcement = Some(self.enforcement);
        status
            .caveats
            .splice(..0, self.caveats.get().iter().cloned().chain(caveats).chain(resets.caveats()));
        Ok((status, sketches))
    }

    async fn why_path(
        &self,
        peer: &Peer,
        inventory: &Inventory,
        path: String,
    ) -> Result<why::Answer, Status> {
        let viewer = Viewer::of(peer.user).naming([path.clone()]);
        match submit::resolve(peer, vec![path.clone()]).await?.pop() {
            Some(Target::Device(device) | Target::Forbidden(device)) => {
                let device = self.scanner.classes.get().complete(inventory, device);
                self.query(move |engine| why::devices(engine, &viewer, &path, vec![device])).await
            }
            Some(Target::Volume(volume)) => {
                self.query(move |engine| why::volume(engine, &viewer, volume)).await
            }
            _ => Err(invalid(format!(
                "{path} is nothing that a job can hold; give a device or a directory"
            ))),
        }
    }

    pub(super) async fn describe(
        self,
        peer: Peer,
        request: v1::StatusRequest,
    ) -> Result<v1::StatusResponse, Status> {
        let classes = self.scanner.classes.get();
        let inventory = match classes.inventory().await {
            Some(fresh) => fresh,
            None => self.query(|engine| engine.scans().inventory().borrow().clone()).await?,
        };
        let (mut status, sketches) = self.snapshot(Viewer::of(peer.user)).await?;
        if request.openers
            || status.kubernetes.as_ref().is_some_and(|it| it.mode == Mode::Observe.name())
        {
            let context = self.query(|engine| engine.scan_context()).await?;
            status.openers =
                super::openers::openers(&self.scanner.users, &classes, &inventory, context).await;
        }
        let shown = inventory
            .into_iter()
            .filter(|(name, all)| !all.is_empty() || classes.is_configured(name));
        status.classes = shown.map(|class| view::class(class, &sketches)).collect();
        status.holds = view::complete(sketches, false).await;
        Ok(status)
    }

    pub(super) async fn explain(
        self,
        peer: Peer,
        v1::WhyRequest { subject, quick }: v1::WhyRequest,
    ) -> Result<v1::WhyResponse, Status> {
        let user = peer.user;
        let inventory = self.scanner.classes.get().inventory().await.unwrap_or_default();
        let answer = match subject {
            Some(Subject::Word(word)) => {
                let (inventory, asked) = (inventory.clone(), word.clone());
                match self
                    .query(move |engine| why::word(engine, &inventory, user, &asked))
                    .await??
                {
                    Some(answer) => answer,
                    None => why::finished(
                        self.end_of(&peer, word.clone()).await?.as_deref(),
                        user,
                        &word,
                    )?,
                }
            }
            Some(Subject::Resource(word)) => {
                let (inventory, unknown) = (inventory.clone(), why::unknown(&word));
                self.query(move |engine| why::resource(engine, &inventory, user, &word))
                    .await??
                    .ok_or(unknown)?
            }
            Some(Subject::Path(path)) => self.why_path(&peer, &inventory, path).await?,
            None => return Err(invalid("name a job or a resource")),
        };
        let context = self.query(|engine| engine.scan_context()).await?;

        // The subject's own, and those of the drains that it waits for.
        let holds = answer
            .holds
            .iter()
            .enumerate()
            .filter(|(index, it)| *index == 0 || it.hold.stage() != v1::Stage::Unspecified);
        let grants =
            holds.take(MAX_SEARCHED).map(|(_, it)| (it.hold.id.parse().ok(), it.grant.clone()));
        let unheld = Grant {
            devices: answer.unheld.clone(),
            volumes: Vec::from_iter(answer.unheld_volume),
            ..Grant::default()
        };
        let mut bystanders = Vec::new();
        for (hold, grant) in grants.chain([(None, unheld)]).filter(|_| !quick).collect::<Vec<_>>() {
            bystanders.extend(bystanders::of(&self.scanner, &context, user, hold, grant).await);
        }

        let found =
            self.scanner.inspect(answer.unheld.into_iter().collect(), &inventory, context).await;
        let unused = |it: &DeviceState| matches!(it, DeviceState::Clear | DeviceState::Dirty(_));
        let free = match answer.enough {
            Some(enough) => {
                found.values().filter(|device_state| unused(device_state)).count() >= enough
            }
            None => answer.holds.is_empty() && found.values().all(unused),
        };
        let mut sketches = answer.holds;
        let explain = move |engine: &Engine| {
            view::number(engine, &mut sketches);
            let ledger = engine.ledger();
            for bystander in &mut bystanders {
                let hold = bystander.holder.as_ref().and_then(|id| ledger.hold(id.parse().ok()?));
                bystander.holder_name = hold.map(|hold| hold.request.name.to_string());
            }
            (
                found
                    .iter()
                    .filter_map(|(device, it)| {
                        explain::device_state(ledger, &Viewer::of(user), &device.path, it)
                            .map(Into::into)
                    })
                    .collect(),
                bystanders,
                sketches,
            )
        };
        let (obstacles, bystanders, sketches) = self.query(explain).await?;
        let (summary, subjects, holds) =
            (answer.summary, answer.subjects, view::complete(sketches, true).await);
        let whole = v1::WhyResponse {
            summary,
            holds,
            obstacles,
            bystanders,
            subjects,
            free,
            finished: answer.finished,
            next: Vec::new(),
        };
        Ok(v1::WhyResponse { next: advice::next(&whole), ..whole })
    }
}
