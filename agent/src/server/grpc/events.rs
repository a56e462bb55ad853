//! `Events` and `Timeline`.

use std::sync::Arc;

use holdover_api::v1;
use resource_manager::HoldId;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::BroadcastStream;
use tokio_stream::wrappers::errors::BroadcastStreamRecvError;
use tonic::Code;
use tonic::codegen::BoxStream;

use super::error::{Result, refuse};
use super::limits::in_turn;
use super::peer::Peer;
use super::timeline::Spans;
use super::{Service, convert, why};
use crate::engine::Engine;
use crate::linux::malloc::trim;
use crate::linux::{self, wall_micros};
use crate::state::history::{Copy, Entry, Line};
use crate::util::deadline::{Kind, run_with_deadline};

type Lines<'a> = &'a mut dyn Iterator<Item = Line>;

impl Service {
    pub(super) async fn replay(
        &self,
        peer: Peer,
        v1::EventsRequest { follow, all, only_new }: v1::EventsRequest,
    ) -> Result<BoxStream<v1::Event>> {
        let share = peer.allowance.follower()?;
        let (this, reader) = (self.clone(), peer.clone());
        let read = async move {
            let read = move |engine: &Engine| {
                let history = engine.history();
                let recent = history.recent().filter(|_| !all && !only_new).cloned();
                (Vec::from_iter(recent), all.then(|| history.disk().copy()), history.follow())
            };
            let (recent, copy, feed) = this.query(read).await?;
            let event = |line| if let Line::Event(entry) = line { Some(entry) } else { None };
            let Some(copy) = copy else { return Ok((recent, feed)) };
            let events = move |lines: Lines| lines.filter_map(event).collect();
            Ok((read_history(&reader, copy, events).await?, feed))
        };
        let turn = if all { peer.allowance.turn_to_query().await } else { None };
        let (earlier, feed) = in_turn(turn, read).await?;
        let feed = BroadcastStream::new(feed).take(if follow { usize::MAX } else { 0 });
        let show = move |entry: Result<Arc<Entry>, _>| match entry {
            Ok(entry) => {
                let _counted = (&peer, &share);
                Ok(convert::event(&entry, peer.user))
            }
            Err(BroadcastStreamRecvError::Lagged(count)) => Ok(v1::Event {
                detail: format!("{count} events"),
                time: linux::timestamp(wall_micros()),
                monotonic_ns: linux::now().0,
                kind: v1::Kind::Skipped.into(),
                ..v1::Event::default()
            }),
        };
        Ok(Box::pin(tokio_stream::iter(earlier).map(Ok).chain(feed).map(show)))
    }

    /// The last event of the latest finished job of this name or id.
    pub(super) async fn end_of(&self, peer: &Peer, word: String) -> Result<Option<Arc<Entry>>> {
        let (is_id, asked) = (word.parse::<HoldId>().is_ok(), word.clone());
        let recent = move |engine: &Engine| {
            engine.history().recent().rfind(|entry| why::is_end_of(entry, &asked)).cloned()
        };
        match self.query(recent).await? {
            None if !is_id => {}
            found => return Ok(found),
        }
        let copy = self.query(|engine| engine.history().disk().copy()).await?;
        let end = move |line| match line {
            Line::Event(entry) if why::is_end_of(&entry, &word) => Some(entry),
            _ => None,
        };
        read_history(peer, copy, |lines| lines.filter_map(end).last()).await
    }

    pub(super) async fn spans(
        self,
        peer: Peer,
        v1::TimelineRequest { since_ms }: v1::TimelineRequest,
    ) -> Result<v1::TimelineResponse> {
        let copy = self.query(|engine| engine.history().disk().copy()).await?;
        let (user, now_us) = (peer.user, wall_micros());
        let from_us = since_ms.map(|ms| now_us.saturating_sub(ms.saturating_mul(1000)));
        let spans = read_history(&peer, copy, move |lines| {
            lines.collect::<Spans>().shown_to(user, from_us, now_us)
        });
        Ok(v1::TimelineResponse {
            node: linux::host_name().unwrap_or_default(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ..spans.await?
        })
    }
}

/// Reads a copy of the history, on a thread of its own.
async fn read_history<T: Send + 'static>(
    peer: &Peer,
    copy: Copy,
    read: impl FnOnce(Lines) -> T + Send + 'static,
) -> Result<T> {
    let problem = "the history cannot be read in time; check the disk of history_dir";
    let silent = || refuse(Code::FailedPrecondition, problem);
    let text = copy.text().await.ok_or_else(silent)?;
    let read = move || {
        let result = read(&mut Line::all_in(&text));
        drop(text);
        trim();
        result
    };
    run_with_deadline(Kind::Path(peer.user), "history", read).await.map_err(|_| silent())
}
