//! The RPCs. Each does what can block out here, and sends the engine a command only to decide.

use std::time::Duration;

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
use crate::batch::run::{Delete, Enter, Submit};
use crate::engine::{Follow, Progress};
use crate::linux;
use crate::util::text::clip_words;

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
        let (peer, id) = (Peer::of(&request)?, linux::new_id());
        let (turn, this) = (peer.allowance.turn_to_act().await, self.clone());
        let read = async move {
            let (launcher, membership) = peer.identify().await?;
            submit::refuse_nesting(&membership, id)?;
            let (mut sent, classes) = (request.into_inner(), this.scanner.classes.get());
            let command = clip_words(std::mem::take(&mut sent.command));
            let request = submit::request(id, &peer, sent, &this.settings.get(), &classes).await?;
            Ok((launcher, request, command))
        };
        let (launcher, request, command) = in_turn(turn, read).await?;
        let policy = Some(request.policy.to_string());
        let jobs_per_user = self.settings.get().jobs_per_user;
        let id = self.send(Submit { id, launcher, request, command, jobs_per_user }).await??;
        Ok(Response::new(v1::SubmitResponse { id: id.to_string(), policy }))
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
        let (user, grace) = (peer.user, grace_ms.map(Duration::from_millis));
        let (id, name) = self.send(Delete { job, user, grace, force }).await??;
        Ok(Response::new(v1::DeleteResponse { id: id.to_string(), name: name.to_string() }))
    }

    async fn status(&self, request: Request<v1::StatusRequest>) -> Reply<v1::StatusResponse> {
        let peer = Peer::of(&request)?;
        let turn = peer.allowance.turn_to_query().await;
        let describe = self.clone().describe(peer, request.get_ref().openers);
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
}
