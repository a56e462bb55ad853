//! The RPCs. Each does what can block out here, and sends the engine a command only to decide.

use holdover_api::v1;
use holdover_api::v1::holdover_server::Holdover;
use resource_manager::HoldId;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status};

use super::error::{invalid, stopping};
use super::limits::in_turn;
use super::peer::Peer;
use super::{Service, acquire, convert, submit};
use crate::batch::external::{Accept, Bind, Release};
use crate::batch::run::Enter;
use crate::engine::{Follow, Progress};

type Reply<T> = Result<Response<T>, Status>;

fn parse_id(id: &str) -> Result<HoldId, Status> {
    id.parse().map_err(|error: resource_manager::BadHoldId| invalid(error))
}

/// What a waiter is told. Its call counts against `peer` for as long as it listens.
fn steps(progress: watch::Receiver<Progress>, peer: Peer) -> Reply<BoxStream<v1::EnterResponse>> {
    Ok(Response::new(Box::pin(WatchStream::new(progress).map(move |progress| {
        let _counted = &peer;
        convert::step(progress)
    }))))
}

#[tonic::async_trait]
impl Holdover for Service {
    async fn submit(&self, request: Request<v1::SubmitRequest>) -> Reply<v1::SubmitResponse> {
        self.submit_job(Peer::of(&request)?, request.into_inner()).await.map(Response::new)
    }

    type EnterStream = BoxStream<v1::EnterResponse>;

    async fn enter(&self, request: Request<v1::EnterRequest>) -> Reply<Self::EnterStream> {
        let id = parse_id(&request.get_ref().id)?;
        let peer = Peer::of(&request)?;
        let (turn, who) = (peer.allowance.turn_to_act().await, peer.clone());
        let (caller, membership) = in_turn(turn, async move { who.identify().await }).await?;
        submit::refuse_nesting(&membership, id)?;
        let keeps_device_rules = self.settings.get().keep_device_rules && !peer.user.is_root();
        steps(self.send(Enter { id, caller, keeps_device_rules }).await??, peer)
    }

    async fn wait(&self, request: Request<v1::WaitRequest>) -> Reply<v1::WaitResponse> {
        let id = parse_id(&request.get_ref().id)?;
        let turn = Peer::of(&request)?.allowance.turn_to_act().await;
        let progress = self.send(Follow(id)).await?;
        drop(turn);
        let mut response = v1::WaitResponse::default();
        if let Some(mut progress) = progress {
            let ended = progress.wait_for(|progress| {
                matches!(progress, Progress::Finished(..) | Progress::Rejected(_))
            });
            if let Progress::Finished(cause, detail) = &*ended.await.map_err(|_| stopping())? {
                response = v1::WaitResponse { cause: *cause as i32, detail: detail.clone() };
            }
        }
        Ok(Response::new(response))
    }

    async fn delete(&self, request: Request<v1::DeleteRequest>) -> Reply<v1::DeleteResponse> {
        let peer = Peer::of(&request)?;
        let _turn = peer.allowance.turn_to_act().await;
        let v1::DeleteRequest { job, grace_ms, force } = request.into_inner();
        let selection = Some(v1::Selection { jobs: vec![job], ..v1::Selection::default() });
        let request = v1::DeleteManyRequest { selection, grace_ms, force };
        let (mut deleted, mut errors) = self.delete_jobs(peer.user, request).await?;
        errors
            .pop()
            .map_or(Ok(Response::new(deleted.pop().unwrap_or_default())), |error| Err(error.into()))
    }

    async fn delete_many(
        &self,
        request: Request<v1::DeleteManyRequest>,
    ) -> Reply<v1::DeleteManyResponse> {
        let peer = Peer::of(&request)?;
        let _turn = peer.allowance.turn_to_act().await;
        let (deleted, errors) = self.delete_jobs(peer.user, request.into_inner()).await?;
        let errors =
            errors.into_iter().map(|error| Status::from(error).message().to_owned()).collect();
        Ok(Response::new(v1::DeleteManyResponse { deleted, errors }))
    }

    async fn jobs(&self, request: Request<v1::JobsRequest>) -> Reply<v1::JobsResponse> {
        let peer = Peer::of(&request)?;
        let turn = peer.allowance.turn_to_query().await;
        in_turn(turn, self.clone().list_jobs(peer.user, request.into_inner()))
            .await
            .map(Response::new)
    }

    async fn usage(&self, request: Request<v1::UsageRequest>) -> Reply<v1::UsageResponse> {
        let turn = Peer::of(&request)?.allowance.turn_to_query().await;
        in_turn(turn, self.clone().add_up(request.into_inner())).await.map(Response::new)
    }

    async fn status(&self, request: Request<v1::StatusRequest>) -> Reply<v1::StatusResponse> {
        let peer = Peer::of(&request)?;
        let turn = peer.allowance.turn_to_query().await;
        let describe = self.clone().describe(peer, request.into_inner());
        in_turn(turn, describe).await.map(Response::new)
    }

    async fn why(&self, request: Request<v1::WhyRequest>) -> Reply<v1::WhyResponse> {
        let peer = Peer::of(&request)?;
        let turn = peer.allowance.turn_to_query().await;
        in_turn(turn, self.clone().explain(peer, request.into_inner())).await.map(Response::new)
    }

    type EventsStream = BoxStream<v1::Event>;

    async fn events(&self, request: Request<v1::EventsRequest>) -> Reply<Self::EventsStream> {
        self.replay(Peer::of(&request)?, request.into_inner()).await.map(Response::new)
    }

    async fn timeline(&self, request: Request<v1::TimelineRequest>) -> Reply<v1::TimelineResponse> {
        let peer = Peer::of(&request)?;
        let turn = peer.allowance.turn_to_query().await;
        in_turn(turn, self.clone().spans(peer, request.into_inner())).await.map(Response::new)
    }

    type AcquireStream = BoxStream<v1::EnterResponse>;

    async fn acquire(&self, request: Request<v1::AcquireRequest>) -> Reply<Self::AcquireStream> {
        let peer = Peer::root(&request, "acquire")?;
        let turn = peer.allowance.turn_to_act().await;
        steps(in_turn(turn, self.clone().reserve(peer.clone(), request.into_inner())).await?, peer)
    }

    async fn accept(&self, request: Request<v1::AcceptRequest>) -> Reply<v1::AcceptResponse> {
        Peer::root(&request, "acquire")?;
        self.send(Accept(parse_id(&request.get_ref().id)?)).await??;
        Ok(Response::new(v1::AcceptResponse {}))
    }

    async fn bind(&self, request: Request<v1::BindRequest>) -> Reply<v1::BindResponse> {
        Peer::root(&request, "acquire")?;
        let v1::BindRequest { id, cgroup, inode } = request.into_inner();
        let caveat = self.send(Bind(parse_id(&id)?, acquire::bound(&cgroup, inode)?)).await??;
        if let Some(caveat) = &caveat {
            tracing::warn!("{caveat}");
        }
        Ok(Response::new(v1::BindResponse { caveats: Vec::from_iter(caveat) }))
    }

    async fn release(&self, request: Request<v1::ReleaseRequest>) -> Reply<v1::ReleaseResponse> {
        Peer::root(&request, "release")?;
        let word = request.into_inner().hold;
        let (id, name) = self.send(Release(word.clone())).await??.unzip();
        let (id, name) = (id.map(|id| id.to_string()), name.map_or(word, |name| name.to_string()));
        Ok(Response::new(v1::ReleaseResponse { id, name }))
    }

    async fn abandon(&self, request: Request<v1::AbandonRequest>) -> Reply<v1::AbandonResponse> {
        let peer = Peer::root(&request, "abandon a hold")?;
        self.abandon_hold(peer, request.into_inner()).await.map(Response::new)
    }

    async fn cordon(&self, request: Request<v1::CordonRequest>) -> Reply<v1::CordonResponse> {
        let peer = Peer::root(&request, "change what is in service")?;
        // What is stored must take effect, even if the caller has gone.
        in_turn(None, self.clone().change_cordons(peer, request.into_inner()))
            .await
            .map(Response::new)
    }

    async fn prioritize(
        &self,
        request: Request<v1::PrioritizeRequest>,
    ) -> Reply<v1::PrioritizeResponse> {
        let peer = Peer::root(&request, "move a job in the queue")?;
        self.move_jobs(peer.user, request.into_inner()).await.map(Response::new)
    }
}
