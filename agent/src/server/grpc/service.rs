//! The RPCs. Each does what can block out here, and calls the engine only to decide.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use holdover_api::v1;
use holdover_api::v1::enter_response::Step;
use holdover_api::v1::holdover_server::Holdover;
use resource_manager::{Cause, HoldId, Input};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Code, Request, Response, Status};

use super::limits::Share;
use super::peer::Peer;
use super::refusal::{invalid, refuse};
use super::{acquire, submit, why};
use crate::batch::run::{Progress, Refusal};
use crate::devices::Scanner;
use crate::engine::{Engine, Handles};
use crate::linux;
use crate::util::Current;
use crate::util::text::clip_words;

type Reply<T> = Result<Response<T>, Status>;
pub(super) type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
pub struct Service {
    pub engine: Handles,
    pub scanner: Arc<Scanner>,
    pub terms: Current<submit::Terms>,
    /// What this kernel lacks, and what is wrong with the config.
    pub caveats: Current<Vec<String>>,
    pub config: Option<PathBuf>,
}

impl Service {
    pub(super) async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Status> {
        self.engine.jobs.call(call).await.ok_or_else(stopping)
    }
}

/// The work goes on if its call is cancelled, as its threads would, and keeps its turn until it has ended.
pub(super) async fn in_turn<T: Send + 'static>(
    turn: Option<Share>,
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Result<T, Status> {
    let work = tokio::spawn(async { (work.await, turn).0 });
    work.await.map_err(|_| stopping())?
}

pub(super) fn stopping() -> Status {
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

pub(super) fn parse_id(id: &str) -> Result<HoldId, Status> {
    id.parse().map_err(|error: resource_manager::BadHoldId| invalid(error))
}

/// What a waiter is told. Its call counts against `peer` for as long as it listens.
pub(super) fn steps(progress: watch::Receiver<Progress>, peer: Peer) -> Replies<v1::EnterResponse> {
    Box::pin(WatchStream::new(progress).map(move |progress| {
        let _counted = &peer;
        let step = match progress {
            Progress::Waiting(obstacles) => Step::Waiting(v1::Waiting { obstacles }),
            Progress::Running(start) => Step::Start(start),
            Progress::Draining(over) | Progress::Finished(over) => Step::Over(over),
            Progress::Rejected(why) => return Err(refuse(Code::FailedPrecondition, why)),
        };
        Ok(v1::EnterResponse { step: Some(step) })
    }))
}

#[tonic::async_trait]
impl Holdover for Service {
    async fn submit(&self, request: Request<v1::SubmitRequest>) -> Reply<v1::SubmitResponse> {
        let (peer, id) = (Peer::of(&request)?, linux::new_id());
        let (turn, this) = (peer.allowance.turn_to_act().await, self.clone());
        let read = async move {
            let (launcher, membership) = peer.identify().await?;
            submit::refuse_nesting(&membership, id)?;
            let (mut sent, classes) = (request.into_inner(), this.scanner.classes.get());
            let command = clip_words(std::mem::take(&mut sent.command));
            Ok((
                launcher,
                submit::request(id, &peer, sent, &this.terms.get(), &classes).await?,
                command,
            ))
        };
        let (launcher, request, command) = in_turn(turn, read).await?;
        let policy = Some(request.policy.to_string());
        let most = self.terms.get().jobs_per_user;
        let submit = move |engine: &mut Engine| {
            engine.refresh_topology();
            let id = engine.with_jobs(|jobs, ledger| {
                jobs.submit(ledger, id, launcher, request, command, most)
            })?;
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
        let (turn, who) = (peer.allowance.turn_to_act().await, peer.clone());
        let (caller, membership) = in_turn(turn, async move { who.identify().await }).await?;
        submit::refuse_nesting(&membership, id)?;
        let keeps_rules = self.terms.get().keep_device_rules && !peer.user.is_root();
        let entered = self.call(move |engine| {
            let entered = engine
                .with_jobs(|jobs, ledger| jobs.enter(ledger, id, caller.clone(), keeps_rules));
            entered.inspect(|_| engine.attended_by(id, caller))
        });
        Ok(Response::new(steps(entered.await??, peer)))
    }

    async fn wait(&self, request: Request<v1::WaitRequest>) -> Reply<v1::WaitResponse> {
        let id = parse_id(&request.get_ref().id)?;
        let mut response = v1::WaitResponse::default();
        let turn = Peer::of(&request)?.allowance.turn_to_act().await;
        let progress = self.call(move |engine| engine.progress(id)).await?;
        drop(turn);
        if let Some(mut progress) = progress {
            let ended =
                progress.wait_for(|it| matches!(it, Progress::Finished(_) | Progress::Rejected(_)));
            if let Progress::Finished(over) = &*ended.await.map_err(|_| stopping())? {
                response = v1::WaitResponse { cause: over.cause, detail: over.detail.clone() };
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
            if hold.is_pod() {
                return Err(invalid(format!(
                    "{job} is a pod, and only the kubelet stops those; use kubectl"
                )));
            }
            if engine.acquired().has(hold.id) {
                return Err(invalid(format!(
                    "{job} is Slurm's or systemd's to stop; do that, or give its hold up with holdover release"
                )));
            }
            if hold.request.user != peer.user && !peer.user.is_root() {
                return Err(Status::permission_denied(format!(
                    "job {job} is another user's; ask them, or root"
                )));
            }
            let (id, name) = (hold.id, hold.request.name.to_string());
            let grace = grace_ms.map(Duration::from_millis);
            engine.tell(Input::Drain { id, cause: Cause::Deleted, grace, force });
            Ok(Response::new(v1::DeleteResponse { id: id.to_string(), name }))
        };
        self.call(delete).await?
    }

    async fn status(&self, request: Request<v1::StatusRequest>) -> Reply<v1::StatusResponse> {
        let peer = Peer::of(&request)?;
        in_turn(
            peer.allowance.turn_to_look().await,
            self.clone().describe(peer, request.into_inner()),
        )
        .await
        .map(Response::new)
    }

    async fn why(&self, request: Request<v1::WhyRequest>) -> Reply<v1::WhyResponse> {
        let peer = Peer::of(&request)?;
        let turn = peer.allowance.turn_to_look().await;
        in_turn(turn, self.clone().explain(peer, request.into_inner())).await.map(Response::new)
    }

    type EventsStream = Replies<v1::Event>;

    async fn events(&self, request: Request<v1::EventsRequest>) -> Reply<Self::EventsStream> {
        self.replay(Peer::of(&request)?, request.into_inner()).await.map(Response::new)
    }

    async fn timeline(&self, request: Request<v1::TimelineRequest>) -> Reply<v1::TimelineResponse> {
        let peer = Peer::of(&request)?;
        let turn = peer.allowance.turn_to_look().await;
        in_turn(turn, self.clone().spans(peer, request.into_inner())).await.map(Response::new)
    }

    type AcquireStream = Replies<v1::EnterResponse>;

    async fn acquire(&self, request: Request<v1::AcquireRequest>) -> Reply<Self::AcquireStream> {
        let peer = Peer::root(&request, "acquire")?;
        let turn = peer.allowance.turn_to_act().await;
        in_turn(turn, self.clone().reserve(peer, request.into_inner())).await.map(Response::new)
    }

    async fn accept(&self, request: Request<v1::AcceptRequest>) -> Reply<v1::AcceptResponse> {
        Peer::root(&request, "acquire")?;
        let id = parse_id(&request.get_ref().id)?;
        let accept =
            move |engine: &mut Engine| engine.with_acquired(|all, ledger| all.accept(ledger, id));
        self.call(accept).await?.map_err(invalid)?;
        Ok(Response::new(v1::AcceptResponse {}))
    }

    async fn bind(&self, request: Request<v1::BindRequest>) -> Reply<v1::BindResponse> {
        Peer::root(&request, "acquire")?;
        self.call(|engine| acquire::bind(engine, request.into_inner())).await?.map(Response::new)
    }

    async fn release(&self, request: Request<v1::ReleaseRequest>) -> Reply<v1::ReleaseResponse> {
        Peer::root(&request, "release")?;
        self.call(|engine| acquire::release(engine, request.into_inner())).await?.map(Response::new)
    }

    async fn abandon(&self, request: Request<v1::AbandonRequest>) -> Reply<v1::AbandonResponse> {
        let peer = Peer::root(&request, "abandon a hold")?;
        self.overrule(peer, request.into_inner()).await.map(Response::new)
    }
}
