//! `wait`.

use std::time::Duration;

use holdover_api::v1::why_request::Subject;
use holdover_api::v1::{Event, EventsRequest, Hold, Stage, WhyResponse};
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};
use tonic::Streaming;

use super::turn::{Limit, gave_up};
use super::{Client, Reminders, print, render};
use crate::cli::WaitArgs;
use crate::util::Output;
use crate::util::failure::{Exit, Failure};
use crate::util::text::say;
use crate::util::units::{brief, millis};

/// A process outside every hold closes a device with no event.
const BACKSTOP: Duration = Duration::from_secs(1);
/// On a busy node, looks take about one part in this many of the time.
const SHARE: u32 = 4;

#[derive(Serialize)]
struct Waited {
    waited_ms: u64,
}

enum Goal {
    /// No hold is draining or, with `true`, there is none.
    Node(bool),
    /// It has yet to be looked up.
    Word(String),
    Resource(Subject),
    /// The holds that a name stood for. One that has the name later is another.
    Holds(Vec<String>),
}

pub async fn wait(client: &Client, args: WaitArgs, output: Output) -> Result<(), Failure> {
    let wait_timeout = args.timeout.or(args.no_wait.then_some(Duration::ZERO));
    Limit::new(wait_timeout).on(pursue(client, args, wait_timeout, output)).await
}

async fn pursue(
    client: &Client,
    args: WaitArgs,
    wait_timeout: Option<Duration>,
    output: Output,
) -> Result<(), Failure> {
    let began = Instant::now();
    client.connect_within(wait_timeout.unwrap_or_default()).await?;
    let mut goals: Vec<_> = args.subjects.into_iter().map(Goal::Word).collect();
    goals.extend(goals.is_empty().then_some(Goal::Node(args.all)));
    let (mut events, mut reminders) =
        (follow(client).await, Reminders::after(Duration::from_secs(1)));
    let (mut remind_after, mut first) = (reminders.next(), true);
    loop {
        let (looked, mut reasons) = (Instant::now(), Vec::new());
        for goal in &mut goals {
            reasons.extend(match goal.delay(client).await {
                Err(lost) if lost.exit == Exit::Unreachable && !first => Some(lost.message),
                delay => delay?,
            });
        }
        if reasons.is_empty() {
            return print(output, &Waited { waited_ms: millis(began.elapsed()) }, |_| Vec::new());
        }
        let left = wait_timeout.map_or(Duration::MAX, |it| it.saturating_sub(began.elapsed()));
        if left.is_zero() {
            return Err(gave_up(began, &reasons.join("; ")));
        }
        if began.elapsed() >= remind_after {
            say(format!("waiting for {} now: {}", brief(began.elapsed()), reasons.join("; ")));
            remind_after += reminders.next();
        }
        first = false;
        sleep((looked.elapsed() * SHARE).min(left).min(BACKSTOP)).await;
        news(client, &mut events, left.min(BACKSTOP)).await;
    }
}

async fn follow(client: &Client) -> Option<Streaming<Event>> {
    let request = EventsRequest { follow: true, all: false, only_new: true };
    client.ask(async |api| api.events(request).await).await.ok()
}

/// Returns at the next event or after `most`, and takes all that have come.
async fn news(client: &Client, events: &mut Option<Streaming<Event>>, mut most: Duration) {
    let Some(stream) = events else {
        sleep(most).await;
        *events = follow(client).await;
        return;
    };
    let began = Instant::now();
    while let (Ok(message), true) =
        (timeout(most, stream.message()).await, began.elapsed() < BACKSTOP)
    {
        if !matches!(message, Ok(Some(_))) {
            *events = None;
            return;
        }
        most = Duration::ZERO;
    }
}

impl Goal {
    /// Why it is not met yet.
    async fn delay(&mut self, client: &Client) -> Result<Option<String>, Failure> {
        let first = |holds: Vec<Hold>, counts: &dyn Fn(&Hold) -> bool| {
            holds.iter().find(|hold| counts(hold)).map(render::delay)
        };
        match self {
            Self::Node(all) => Ok(first(client.status().await?.holds, &|it| {
                *all || it.stage() != Stage::Unspecified
            })),
            Self::Holds(ids) => {
                while let Some(id) = ids.last() {
                    let holds = client
                        .why(Subject::Word(id.clone()), true)
                        .await?
                        .map(|it| it.holds)
                        .unwrap_or_default();
                    match first(holds, &|hold| hold.id == *id) {
                        None => ids.pop(),
                        delay => return Ok(delay),
                    };
                }
                Ok(None)
            }
            Self::Word(word) => {
                let (subject, answer) = client.explain(word, true).await?;
                let delay = delay(&answer);
                *self = if answer.free || !answer.subjects.is_empty() {
                    Self::Holds(answer.subjects)
                } else {
                    Self::Resource(subject)
                };
                Ok(delay)
            }
            Self::Resource(subject) => {
                // A claim is known only while it is held.
                let delay = client.why(subject.clone(), true).await?.ok().as_ref().and_then(delay);
                if delay.is_none() {
                    *self = Self::Holds(Vec::new());
                }
                Ok(delay)
            }
        }
    }
}

fn delay(answer: &WhyResponse) -> Option<String> {
    let obstacle = answer.obstacles.first().map(|obstacle| obstacle.reason.clone());
    answer.holds.first().map(render::delay).or(obstacle).filter(|_| !answer.free)
}
