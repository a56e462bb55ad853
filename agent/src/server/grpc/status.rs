//! The answers to `status` and `why`, from the engine and from the kernel.

use std::collections::BTreeMap;

use holdover_api::v1::why_request::Subject;
use holdover_api::v1::{self, StatusResponse, WhyResponse};
use resource_manager::pods::Mode;
use resource_manager::{Device, DeviceState};

use super::error::{Result, reject};
use super::peer::Peer;
use super::view::HoldView;
use super::why::Answer;
use super::{Service, accounts, advice, bystanders, convert, openers, submit, view, why};
use crate::devices::{Inventory, Scanner};
use crate::engine::Engine;
use crate::explain;
use crate::explain::Viewer;
use crate::linux::paths::Target;
use crate::state::accounting::JobState;

/// The most holds for which one `why` searches for bystanders.
const MAX_SEARCHED: usize = 4;

impl Service {
    /// All of the status but the classes and the holds' blockers, which take a scan of devices and processes.
    pub async fn snapshot(&self, viewer: Viewer) -> Result<(StatusResponse, Vec<HoldView>)> {
        let Scanner { users, resets, .. } = &*self.scanner;
        let (caveats, is_from_probes) = users.caveats().await;
        let files = if is_from_probes { v1::Source::Ebpf } else { v1::Source::Procfs };
        let config = self.config.as_ref().filter(|_| viewer.is_root());
        let config = config.map(|path| path.display().to_string());
        let snapshot = move |engine: &Engine| {
            let holds = engine.ledger().holds().into_iter();
            let mut views: Vec<_> =
                holds.map(|hold| view::hold_view(engine, &viewer, hold)).collect();
            view::number(engine, &mut views);
            (StatusResponse { config, ..view::node(engine, files) }, views)
        };
        let (mut status, views) = self.query(snapshot).await?;
        status.policy = self.settings.get().policy.default.to_string();
        status.enforcement = Some(self.enforcement);
        let caveats = [self.caveats.get().to_vec(), caveats].concat();
        status.caveats.splice(..0, caveats.into_iter().chain(resets.caveats()));
        Ok((status, views))
    }

    async fn why_path(&self, peer: &Peer, inventory: &Inventory, path: String) -> Result<Answer> {
        let viewer = Viewer::of(peer.user).naming([path.clone()]);
        match submit::resolve(peer, vec![path.clone()]).await?.pop() {
            Some(Target::Device(device) | Target::Forbidden(device)) => {
                let device = self.scanner.classes.get().complete(inventory, device);
                self.query(move |engine| why::devices(engine, &viewer, &path, vec![device])).await
            }
            Some(Target::Volume(volume)) => {
                self.query(move |engine| why::volume(engine, &viewer, volume)).await
            }
            _ => reject!("{path} is nothing that a job can hold; give a device or a directory"),
        }
    }

    /// The accounts say how a job ended. Only the history knows of pods, and of why a hold was rejected or abandoned.
    async fn why_finished(&self, peer: &Peer, word: String) -> Result<Answer> {
        let end = self.end_of(peer, word.clone()).await?;
        let sought = end.as_ref().map_or(word.clone(), |entry| entry.id.to_string());
        if end.is_none() {
            self.accounting.loaded().await;
        }
        let job = self.accounting.read(|book| book.find(peer.user, &sought).cloned());
        let job = job.filter(|entry| entry.state != JobState::Unfinished);
        why::finished(end, job.map(|entry| accounts::job(&entry, peer.user)), peer.user, &word)
    }

    pub(super) async fn describe(
        self,
        peer: Peer,
        request: v1::StatusRequest,
    ) -> Result<StatusResponse> {
        let classes = self.scanner.classes.get();
        let mut inventory = match classes.inventory().await {
            Some(fresh) => fresh,
            None => self.query(|engine| engine.scans().inventory().borrow().clone()).await?,
        };
        let (mut status, views) = self.snapshot(Viewer::of(peer.user)).await?;
        let mode = status.kubernetes.as_ref().map(|pods| &*pods.mode);
        if request.openers || mode == Some(Mode::Observe.name()) {
            let context = self.query(|engine| engine.scan_context()).await?;
            status.openers = openers(&self.scanner.users, &classes, &inventory, context).await;
        }
        inventory.retain(|name, all| !all.is_empty() || classes.is_configured(name));
        let members = match request.members && !inventory.is_empty() {
            true => self.members(Viewer::of(peer.user), &inventory).await?,
            false => BTreeMap::new(),
        };
        status.classes =
            inventory.into_iter().map(|class| view::class(class, &views, &members)).collect();
        status.holds = view::complete(views, false).await;
        Ok(status)
    }

    pub(super) async fn explain(
        self,
        peer: Peer,
        v1::WhyRequest { subject, quick }: v1::WhyRequest,
    ) -> Result<WhyResponse> {
        let user = peer.user;
        let inventory = self.scanner.classes.get().inventory().await.unwrap_or_default();
        let known = inventory.clone();
        let answer = match subject {
            Some(Subject::Word(word)) => {
                let asked = word.clone();
                match self.query(move |engine| why::word(engine, &known, user, &asked)).await?? {
                    Some(answer) => answer,
                    None => self.why_finished(&peer, word).await?,
                }
            }
            Some(Subject::Resource(word)) => {
                let unknown = why::unknown(&word);
                let answer = self.query(move |engine| why::resource(engine, &known, user, &word));
                answer.await??.ok_or(unknown)?
            }
            Some(Subject::Path(path)) => self.why_path(&peer, &inventory, path).await?,
            None => reject!("name a job or a resource"),
        };
        let Answer { summary, mut holds, subjects, unheld, enough, finished, mut cordoned } =
            answer;
        let context = self.query(|engine| engine.scan_context()).await?;

        let mut bystanders = Vec::new();
        if !quick {
            // The subject's own, and those of the drains that it waits for.
            let drains =
                holds.iter().skip(1).filter(|view| view.hold.stage() != v1::Stage::Unspecified);
            let searched = holds.first().into_iter().chain(drains).take(MAX_SEARCHED);
            let grants = searched.map(|view| (view.hold.id.parse().ok(), view.grant.clone()));
            for (hold, grant) in Vec::from_iter(grants.chain([(None, unheld.clone())])) {
                bystanders.extend(bystanders::of(&self.scanner, &context, user, hold, grant).await);
            }
        }

        let states =
            self.scanner.inspect(unheld.devices.into_iter().collect(), &inventory, context).await;
        let is_unused =
            |state: &&DeviceState| matches!(state, DeviceState::Clear | DeviceState::Dirty(_));
        let unused = states.values().filter(is_unused).count();
        let free = enough
            .map_or(holds.is_empty() && cordoned.is_empty() && unused == states.len(), |enough| {
                unused >= enough
            });
        let explain = move |engine: &Engine| {
            view::number(engine, &mut holds);
            let (ledger, viewer) = (engine.ledger(), Viewer::of(user));
            for bystander in &mut bystanders {
                let hold = bystander.holder.as_ref().and_then(|id| ledger.hold(id.parse().ok()?));
                bystander.holder_name = hold.map(|hold| hold.request.name.to_string());
            }
            let reason = |(device, state): (&Device, _)| {
                explain::device_state(ledger, &viewer, &device.path, state)
            };
            cordoned.extend(states.iter().filter_map(reason));
            (convert::obstacles(cordoned), bystanders, holds)
        };
        let (obstacles, bystanders, holds) = self.query(explain).await?;
        let (holds, next) = (view::complete(holds, true).await, Vec::new());
        let whole =
            WhyResponse { summary, holds, obstacles, bystanders, subjects, free, finished, next };
        Ok(WhyResponse { next: advice::next(&whole, user), ..whole })
    }
}
