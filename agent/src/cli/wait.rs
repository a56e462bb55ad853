//! `holdover wait`.

use std::time::Duration;

use holdover_api::v1::why_request::Subject;
use holdover_api::v1::{Event, EventsRequest, Job, Outcome, Stage, WhyResponse};
use holdover_api::{Client, Error, render};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use tonic::Streaming;

use super::waiting::{FIRST_REMINDER, WaitTimer, connect, next_reminder};
use super::{Exit, Failure, Output, Result, WaitArgs, print, why};
use crate::util::text::say;
use crate::util::units::millis;

/// There is no event when a process outside every hold closes a device, so `wait` also polls.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// After a check, sleep this many times as long as it took, to limit the load on a busy agent.
const SLEEP_FACTOR: u32 = 4;

enum Goal<'a> {
    NoHolds,
    NoDrainingHolds,
    Unresolved(String),
    ResourceFree(Subject),
    /// The ids that a name resolved to. A later hold with the same name is not waited for.
    Released(Vec<String>),
    /// The ids of jobs, and what has become of the first of them.
    Finished(Vec<String>, &'a mut Vec<Job>),
}

pub async fn run(client: &Client, args: WaitArgs, output: Output) -> Result {
    let timer = WaitTimer::start(args.timeout.or(args.no_wait.then_some(Duration::ZERO)));
    if args.check {
        return timer.limit(check(client, &args.subjects, timer, output)).await;
    }
    let mut goals: Vec<_> = args.subjects.into_iter().map(Goal::Unresolved).collect();
    if goals.is_empty() {
        goals.push(if args.all { Goal::NoHolds } else { Goal::NoDrainingHolds });
    }
    timer.limit(wait_for(client, goals, timer)).await?;
    print(output, &json!({ "waited_ms": millis(timer.began.elapsed()) }), |_| Vec::new())
}

/// Waits for jobs, and fails as the first of them did that has not succeeded.
async fn check(client: &Client, words: &[String], timer: WaitTimer, output: Output) -> Result {
    connect(client, timer.timeout).await?;
    let mut ids = Vec::new();
    for word in words {
        ids.push(client.job(word).await?.id);
    }
    let mut jobs = Vec::new();
    wait_for(client, vec![Goal::Finished(ids, &mut jobs)], timer).await?;
    print(output, &json!({ "waited_ms": millis(timer.began.elapsed()), "jobs": jobs }), |_| {
        Vec::new()
    })?;
    let Some(failed) = jobs.iter().find(|job| job.outcome() != Outcome::Succeeded) else {
        return Ok(());
    };
    let status = failed.exit_code.or(failed.signal.map(|signal| 128 + signal));
    let status = status.and_then(|status| u8::try_from(status).ok()).filter(|status| *status != 0);
    Err(Failure::new(status.map_or(Exit::Refused, Exit::Job), failed))
}

async fn wait_for(client: &Client, mut goals: Vec<Goal<'_>>, timer: WaitTimer) -> Result {
    connect(client, timer.timeout).await?;
    let mut events = subscribe(client).await;
    let (mut remind_after, mut reminder_delay) = (FIRST_REMINDER, FIRST_REMINDER);
    let mut is_first_check = true;
    loop {
        let check_began = Instant::now();
        let mut reasons = Vec::new();
        for goal in &mut goals {
            match goal.check(client).await {
                Err(lost) if lost.exit == Exit::Unreachable && !is_first_check => {
                    reasons.push(lost.message)
                }
                reason => reasons.extend(reason?),
            }
        }
        if reasons.is_empty() {
            return Ok(());
        }
        if timer.has_expired() {
            return Err(timer.gave_up(&reasons.join("; ")));
        }
        if timer.began.elapsed() >= remind_after {
            say(format!("waiting for {} now: {}", timer.waited(), reasons.join("; ")));
            reminder_delay = next_reminder(reminder_delay);
            remind_after += reminder_delay;
        }
        is_first_check = false;
        let longest = timer.left().unwrap_or(Duration::MAX).min(POLL_INTERVAL);
        sleep((check_began.elapsed() * SLEEP_FACTOR).min(longest)).await;
        events = match events {
            Some(events) => await_events(events, longest).await,
            None => {
                sleep(longest).await;
                subscribe(client).await
            }
        };
    }
}

async fn subscribe(client: &Client) -> Option<Streaming<Event>> {
    let request = EventsRequest { follow: true, all: false, only_new: true };
    client.call(async |api| api.events(request).await).await.ok()
}

/// Waits up to `limit` for an event, and discards all that are queued. Returns the stream unless it has ended.
async fn await_events(mut feed: Streaming<Event>, mut limit: Duration) -> Option<Streaming<Event>> {
    let began = Instant::now();
    while let Ok(message) = timeout(limit, feed.message()).await
        && began.elapsed() < POLL_INTERVAL
    {
        message.ok().flatten()?;
        limit = Duration::ZERO;
    }
    Some(feed)
}

impl Goal<'_> {
    /// Returns why the goal is not met yet.
    async fn check(&mut self, client: &Client) -> Result<Option<String>> {
        match self {
            Self::NoHolds => Ok(client.status().await?.holds.first().map(render::release_delay)),
            Self::NoDrainingHolds => {
                let holds = client.status().await?.holds;
                let draining = holds.iter().find(|hold| hold.stage() != Stage::Unspecified);
                Ok(draining.map(render::release_delay))
            }
            Self::Unresolved(word) => {
                let (subject, answer) = why::resolve(client, word, true).await?;
                let reason = reason(&answer);
                let is_resource = !answer.free && answer.subjects.is_empty();
                *self = if is_resource {
                    Self::ResourceFree(subject)
                } else {
                    Self::Released(answer.subjects)
                };
                Ok(reason)
            }
            Self::ResourceFree(subject) => {
                let reason = reason(&why_or_empty(client, subject.clone()).await?);
                if reason.is_none() {
                    *self = Self::Released(Vec::new());
                }
                Ok(reason)
            }
            Self::Released(ids) => {
                while let Some(id) = ids.last() {
                    if let Some(reason) = release_delay(client, id).await? {
                        return Ok(Some(reason));
                    }
                    ids.pop();
                }
                Ok(None)
            }
            Self::Finished(ids, jobs) => {
                while let Some(id) = ids.get(jobs.len()) {
                    if let Some(reason) = release_delay(client, id).await? {
                        return Ok(Some(reason));
                    }
                    jobs.push(client.job(id).await?);
                }
                Ok(None)
            }
        }
    }
}

async fn release_delay(client: &Client, id: &str) -> Result<Option<String>> {
    let holds = why_or_empty(client, Subject::Word(id.to_owned())).await?.holds;
    Ok(holds.iter().find(|hold| hold.id == id).map(render::release_delay))
}

/// The agent forgets old holds, and knows a volume claim only while it is held.
async fn why_or_empty(client: &Client, subject: Subject) -> Result<WhyResponse, Error> {
    match client.why(subject, true).await {
        Err(Error::NotFound(_)) => Ok(WhyResponse::default()),
        answer => answer,
    }
}

fn reason(answer: &WhyResponse) -> Option<String> {
    match answer.holds.first() {
        _ if answer.free => None,
        Some(hold) => Some(render::release_delay(hold)),
        None => answer.obstacles.first().map(|obstacle| obstacle.reason.clone()),
    }
}
