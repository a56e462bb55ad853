//! The RPCs. Each does what can block out here, and calls the engine only to decide.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use resource_manager::{Cause, Grant, HoldId, Input};
use tokio_stream::wrappers::errors::BroadcastStreamRecvError;
use tokio_stream::wrappers::{BroadcastStream, WatchStream};
use tokio_stream::{Stream, StreamExt};
use tonic::{Code, Request, Response, Status};

use super::peer::Peer;
use super::refusal::{invalid, refuse};
use super::v1::enter_response::Step;
use super::v1::holdover_server::Holdover;
use super::v1::why_request::Subject;
use super::{bystanders, submit, v1, view, why};
use crate::engine::{Engine, Entry, Handles};
use crate::jobs::{Progress, Refusal};
use crate::kernel::paths::Target;
use crate::survey::{Inventory, Surveyor};
use crate::viewer::Viewer;
use crate::{kernel, words};

/// The most holds for which one `why` looks for bystanders.
const MAX_SEARCHED: usize = 4;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
pub struct Service {
    pub engine: Handles,
    pub surveyor: Arc<Surveyor>,
    pub terms: submit::Terms,
    /// What this kernel lacks.
    pub caveats: Vec<String>,
}

impl Service {
    async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Status> {
        self.engine.jobs.call(call).await.ok_or_else(stopping)
    }

    async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Status> {
        self.engine.looks.call(look).await.ok_or_else(stopping)
    }

    /// All of the status but the classes and the holds' blockers, which take a look at devices and processes.
    pub async fn snapshot(
        &self,
        viewer: Viewer,
    ) -> Result<(v1::StatusResponse, Vec<view::Sketch>), Status> {
        let Surveyor { users, resets, .. } = &*self.surveyor;
        let (caveats, lowered) = users.caveats().await;
        let files =
            if users.has_probes() && !lowered { v1::Source::Ebpf } else { v1::Source::Procfs };
        let snapshot = move |engine: &mut Engine| {
            engine.refresh_topology();
            engine.retry_store();
            let sketches =
                engine.ledger().holds().into_iter().map(|hold| view::sketch(engine, &viewer, hold));
            (view::node(engine, files), sketches.collect())
        };
        let (mut status, sketches) = self.look(snapshot).await?;
        status.policy = self.terms.rules.policy.to_string();
        status
            .caveats
            .splice(..0, self.caveats.iter().cloned().chain(caveats).chain(resets.caveats()));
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
                let device = self.surveyor.classes.complete(inventory, device);
                self.look(move |engine| why::devices(engine, &viewer, &path, vec![device])).await
            }
            Some(Target::Volume(volume)) => {
                self.look(move |engine| why::volume(engine, &viewer, volume)).await
            }
            _ => Err(invalid(format!(
                "{path} is nothing that a job can hold; give a device or a directory"
            ))),
        }
    }
}

fn stopping() -> Status {
    Status::unavailable("the agent is stopping")
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::Unknown => Code::NotFound,
            Refusal::Stranger => Code::PermissionDenied,
            Refusal::TooMany(_) => Code::FailedPrecondition,
        };
        refuse(code, refusal)
    }
}

fn parse_id(id: &str) -> Result<HoldId, Status> {
    id.parse().map_err(|error: resource_manager::BadHoldId| invalid(error))
}

#[tonic::async_trait]
impl Holdover for Service {
    async fn submit(&self, request: Request<v1::SubmitRequest>) -> Reply<v1::SubmitResponse> {
        let (peer, id) = (Peer::of(&request)?, kernel::new_id());
        let _turn = peer.allowance.turn_to_act().await;
        let (launcher, membership) = peer.identify().await?;
        submit::refuse_nesting(&membership)?;
        let request =
            submit::request(id, &peer, request.into_inner(), &self.terms, &self.surveyor.classes)
                .await?;
        let policy = Some(request.policy.to_string());
        let most = self.terms.jobs_per_user;
        let submit = move |engine: &mut Engine| {
            engine.refresh_topology();
            let id = engine.with_jobs(|jobs, _| jobs.submit(id, launcher, request, most))?;
            Ok::<_, Refusal>((id, engine.jobs().progress(id).map(|it| it.borrow().clone())))
        };
        match self.call(submit).await?? {
            (_, Some(Progress::Rejected(why))) => Err(refuse(Code::FailedPrecondition, why)),
            (id, _) => Ok(Response::new(v1::SubmitResponse { id: id.to_string(), policy })),
        }
    }

    type EnterStream = Replies<v1::EnterResponse>;

    async fn enter(&self, request: Request<v1::EnterRequest>) -> Reply<Self::EnterStream> {
        let id = parse_id(&request.get_ref().id)?;
        let peer = Peer::of(&request)?;
        let _turn = peer.allowance.turn_to_act().await;
        let (caller, _) = peer.identify().await?;
        let keeps_rules = self.terms.keep_device_rules && !peer.user.is_root();
        let entered = self.call(move |engine| {
            engine.with_jobs(|jobs, ledger| jobs.enter(ledger, id, caller, keeps_rules))
        });
        let progress = entered.await??;
        let steps = WatchStream::new(progress).map(move |progress| {
            let _counted = &peer;
            let step = match progress {
                Progress::Waiting(obstacles) => Step::Waiting(v1::Waiting { obstacles }),
                Progress::Running(start) => Step::Start(start),
                Progress::Draining(over) | Progress::Finished(over) => Step::Over(over),
                Progress::Rejected(why) => return Err(refuse(Code::FailedPrecondition, why)),
            };
            Ok(v1::EnterResponse { step: Some(step) })
        });
        Ok(Response::new(Box::pin(steps)))
    }

    async fn wait(&self, request: Request<v1::WaitRequest>) -> Reply<v1::WaitResponse> {
        let id = parse_id(&request.get_ref().id)?;
        let mut response = v1::WaitResponse::default();
        let turn = Peer::of(&request)?.allowance.turn_to_act().await;
        let progress = self.call(move |engine| engine.jobs().progress(id)).await?;
        drop(turn);
        if let Some(mut progress) = progress {
            let ended =
                progress.wait_for(|it| matches!(it, Progress::Finished(_) | Progress::Rejected(_)));
            if let Progress::Finished(over) = &*ended.await.map_err(|_| stopping())? {
                response.cause = over.cause;
            }
        }
        Ok(Response::new(response))
    }

    async fn delete(&self, request: Request<v1::DeleteRequest>) -> Reply<v1::DeleteResponse> {
        let peer = Peer::of(&request)?;
        let _turn = peer.allowance.turn_to_act().await;
        let v1::DeleteRequest { job, grace_ms, force } = request.into_inner();
        let delete = move |engine: &mut Engine| {
            let ledger = engine.ledger();
            let hold =
                why::job(ledger, peer.user, &job).ok_or_else(|| why::no_such_job(ledger, &job))?;
            if hold.is_assigned() {
                return Err(invalid(format!(
                    "{job} is a pod, and only the kubelet stops those; use kubectl"
                )));
            }
            if hold.request.user != peer.user && !peer.user.is_root() {
                return Err(Status::permission_denied(format!(
                    "job {job} is another user's; ask them, or root"
                )));
            }
            let (id, name) = (hold.id, hold.request.name.to_string());
            let grace = grace_ms.map(Duration::from_millis);
            engine.tell(Input::Unwant { id, cause: Cause::Deleted, grace, force });
            Ok(Response::new(v1::DeleteResponse { id: id.to_string(), name }))
        };
        self.call(delete).await?
    }

    async fn status(&self, request: Request<v1::StatusRequest>) -> Reply<v1::StatusResponse> {
        let peer = Peer::of(&request)?;
        let _turn = peer.allowance.turn_to_look().await;
        let classes = &self.surveyor.classes;
        let inventory = match classes.inventory().await {
            Some(fresh) => fresh,
            None => self.engine.looks.inventory().await,
        };
        let (mut status, sketches) = self.snapshot(Viewer::of(peer.user)).await?;
        let shown = inventory
            .into_iter()
            .filter(|(name, all)| !all.is_empty() || classes.is_configured(name));
        status.classes = shown.map(view::class).collect();
        status.holds = view::complete(sketches).await;
        Ok(Response::new(status))
    }

    async fn why(&self, request: Request<v1::WhyRequest>) -> Reply<v1::WhyResponse> {
        let (peer, v1::WhyRequest { subject, quick }) = (Peer::of(&request)?, request.into_inner());
        let (_turn, user) = (peer.allowance.turn_to_look().await, peer.user);
        let inventory = self.surveyor.classes.inventory().await.unwrap_or_default();
        let answer = match subject {
            Some(Subject::Word(word)) => {
                let inventory = inventory.clone();
                self.look(move |engine| why::word(engine, &inventory, user, &word)).await??
            }
            Some(Subject::Path(path)) => self.why_path(&peer, &inventory, path).await?,
            None => return Err(invalid("name a job or a resource")),
        };
        let context = self.look(|engine| engine.context()).await?;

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
            bystanders.extend(bystanders::of(&self.surveyor, &context, user, hold, grant).await);
        }

        let found =
            self.surveyor.inspect(answer.unheld.into_iter().collect(), &inventory, context).await;
        let explain = move |engine: &mut Engine| {
            let ledger = engine.ledger();
            for bystander in &mut bystanders {
                let hold = bystander.holder.as_ref().and_then(|id| ledger.hold(id.parse().ok()?));
                bystander.holder_name = hold.map(|hold| hold.request.name.to_string());
            }
            (
                found
                    .iter()
                    .filter_map(|(device, it)| words::finding(ledger, &device.path, it))
                    .collect(),
                bystanders,
            )
        };
        let ((obstacles, bystanders), holds) =
            (self.look(explain).await?, view::complete(answer.holds).await);
        Ok(Response::new(v1::WhyResponse { summary: answer.summary, holds, obstacles, bystanders }))
    }

    type EventsStream = Replies<v1::Event>;

    async fn events(&self, request: Request<v1::EventsRequest>) -> Reply<Self::EventsStream> {
        let peer = Peer::of(&request)?;
        let share = peer.allowance.follower()?;
        let read = |engine: &mut Engine| {
            (Vec::from_iter(engine.history().recent().cloned()), engine.history().follow())
        };
        let (recent, feed) = self.look(read).await?;
        let feed =
            BroadcastStream::new(feed).take(if request.get_ref().follow { usize::MAX } else { 0 });
        let events = tokio_stream::iter(recent).map(Ok).chain(feed).map(
            move |entry: Result<Arc<Entry>, _>| match entry {
                Ok(entry) => {
                    let _counted = (&peer, &share);
                    Ok(entry.shown_to(peer.user))
                }
                Err(BroadcastStreamRecvError::Lagged(count)) => Ok(v1::Event {
                    detail: format!("{count} events"),
                    ..v1::Event::now(v1::Kind::Skipped)
                }),
            },
        );
        Ok(Response::new(Box::pin(events)))
    }
}
