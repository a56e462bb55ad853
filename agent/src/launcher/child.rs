//! The job's main process: waits for its turn, says why, and becomes the command.

use std::convert::Infallible;
use std::ffi::{CString, OsString};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::errno::Errno;
use resource_manager::CpuSet;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, sleep, sleep_until};
use tonic::Code;

use super::cannot_launch;
use super::signals::Inherited;
use crate::api::v1::enter_response::Step;
use crate::api::v1::{Cause, EnterRequest, Over, Start};
use crate::cli::RunArgs;
use crate::client::{Backoff, Client, Reminders};
use crate::failure::{Exit, Failure};
use crate::text::say;
use crate::units::brief;

/// The agent decides when a wait is over. This is how late it may be, if it is there but silent.
const SILENCE: Duration = Duration::from_secs(30);
/// The least time between two messages about a wait.
const QUIET: Duration = Duration::from_secs(1);

pub fn run(
    client: &Client,
    args: &RunArgs,
    inherited: &Inherited,
    mut launcher: UnixStream,
) -> Result<Infallible, Failure> {
    inherited.restore_mask();
    let began = Instant::now();
    // The exec is inside, so that the runtime is not torn down on the way to it.
    crate::runtime::block_on(async {
        let wait = async {
            let id = receive_id(&launcher).await?;
            let start = Turn::new(client, args.patience(), began).wait(&id, &launcher).await?;
            Ok((id, start))
        };
        let limit =
            args.patience().map_or(Duration::MAX, |patience| patience.saturating_add(SILENCE));
        let waited = tokio::time::timeout(limit, wait).await;
        let (id, start) =
            waited.unwrap_or_else(|_| Err(gave_up(began, "the agent does not answer")))?;
        let _ = launcher.write_all(&[1]);
        Err(exec(args, inherited, id, start))
    })
}

async fn receive_id(launcher: &UnixStream) -> Result<String, Failure> {
    let mut id = [0; 16];
    if asynchronous(launcher)?.read_exact(&mut id).await.is_err() {
        // The launcher was refused, and says why, or it was killed.
        std::process::exit(Exit::Refused as i32);
    }
    Ok(String::from_utf8_lossy(&id).into_owned())
}

fn asynchronous(launcher: &UnixStream) -> Result<tokio::net::UnixStream, Failure> {
    launcher.set_nonblocking(true).map_err(cannot_launch)?;
    launcher.try_clone().and_then(tokio::net::UnixStream::from_std).map_err(cannot_launch)
}

fn gave_up(began: Instant, why: &str) -> Failure {
    Failure::new(Exit::GaveUp, format!("gave up after {}: {why}", brief(began.elapsed())))
}

/// One wait, over as many connections as it takes.
struct Turn<'a> {
    client: &'a Client,
    patience: Option<Duration>,
    began: Instant,
    /// Why it waits now, and what was last said of that.
    reason: String,
    said: Option<(String, Instant)>,
    /// The limit that kept its last call out.
    crowded_out: Option<String>,
    reminders: Reminders,
    remind_at: Option<Instant>,
}

impl<'a> Turn<'a> {
    fn new(client: &'a Client, patience: Option<Duration>, began: Instant) -> Self {
        let reminders = Reminders::after(Duration::from_secs(10));
        Self {
            client,
            patience,
            began,
            reason: String::new(),
            said: None,
            crowded_out: None,
            reminders,
            remind_at: None,
        }
    }

    async fn wait(mut self, id: &str, mut launcher: &UnixStream) -> Result<Start, Failure> {
        let mut backoff = Backoff::default();
        loop {
            match self.listen(id, &mut backoff).await {
                Err(lost) if lost.exit == Exit::Unreachable => {}
                decided => return decided,
            }
            let cause = self.crowded_out.take().unwrap_or("the agent is not running".to_owned());
            if self.patience.is_some_and(|patience| self.began.elapsed() >= patience) {
                return Err(gave_up(self.began, &cause));
            }
            if matches!(launcher.read(&mut [0]), Ok(0)) {
                return Err(Failure::refused(format!(
                    "the job did not start: {}",
                    Cause::Orphaned.phrase()
                )));
            }
            self.reason = format!("{cause}; the job keeps its place");
            if self.due().is_some_and(|due| due <= Instant::now()) {
                self.speak();
            }
            backoff.pause().await;
        }
    }

    async fn listen(&mut self, id: &str, backoff: &mut Backoff) -> Result<Start, Failure> {
        let mut api = self.client.connect().await?;
        let entered = api.enter(EnterRequest { id: id.to_owned() }).await;
        if let Some(limit) =
            entered.as_ref().err().filter(|it| it.code() == Code::ResourceExhausted)
        {
            self.crowded_out = Some(limit.message().to_owned());
            return Err(self.client.lost());
        }
        let mut steps = entered.map_err(|status| self.client.failure(&status))?.into_inner();
        *backoff = Backoff::default();
        loop {
            let due = self.due();
            let reply = tokio::select! {
                biased;
                reply = steps.message() => reply.map_err(|status| self.client.failure(&status))?,
                () = async { match due { Some(due) => sleep_until(due).await, None => sleep(Duration::MAX).await } } => {
                    self.speak();
                    continue;
                }
            };
            match reply.ok_or_else(|| self.client.lost())?.step {
                Some(Step::Waiting(waiting)) => {
                    let reasons: Vec<_> =
                        waiting.obstacles.into_iter().map(|it| it.reason).collect();
                    self.reason = reasons.join("; ");
                }
                Some(Step::Start(start)) => {
                    if self.said.is_some() {
                        say(format!("starting after {}", brief(self.began.elapsed())));
                    }
                    return Ok(start);
                }
                Some(Step::Over(over)) => return Err(self.turned_away(&over)),
                // From a newer agent.
                None => {}
            }
        }
    }

    fn turned_away(&self, over: &Over) -> Failure {
        let why = if over.detail.is_empty() { over.cause().phrase() } else { &over.detail };
        match over.cause() {
            Cause::GaveUp => gave_up(self.began, why),
            _ => Failure::refused(format!("the job did not start: {why}")),
        }
    }

    /// When there is next something to say.
    fn due(&self) -> Option<Instant> {
        match &self.said {
            _ if self.reason.is_empty() || self.patience == Some(Duration::ZERO) => None,
            None => Some(self.began),
            Some((said, at)) if *said != self.reason => Some(*at + QUIET),
            Some(_) => self.remind_at,
        }
    }

    fn speak(&mut self) {
        let now = Instant::now();
        match self.said {
            None => say(format!("waiting: {}", self.reason)),
            Some(_) => {
                say(format!("waiting for {} now: {}", brief(self.began.elapsed()), self.reason))
            }
        }
        self.said = Some((self.reason.clone(), now));
        self.remind_at = Some(now + self.reminders.next());
    }
}

fn exec(args: &RunArgs, inherited: &Inherited, id: String, start: Start) -> Failure {
    if start.exclusive {
        use_whole_cpuset(&start.cpus.parse().unwrap_or_default());
    }
    let ours = [
        ("HOLDOVER_ID", id),
        ("HOLDOVER_CPUS", start.cpus),
        ("HOLDOVER_DEVICES", start.devices.join(",")),
    ];
    let ours = ours.map(|(name, value)| (OsString::from(name), OsString::from(value)));
    let gpus: Vec<_> = start
        .device_ids
        .into_iter()
        .filter(|id| id.starts_with("GPU-") || id.starts_with("MIG-"))
        .collect();
    let cuda = (!gpus.is_empty()).then(|| ("CUDA_VISIBLE_DEVICES".into(), gpus.join(",").into()));
    let ours: Vec<_> = ours.into_iter().chain(cuda).collect();
    let theirs = std::env::vars_os().filter(|(name, _)| ours.iter().all(|ours| ours.0 != *name));
    let entry =
        |(name, value): (OsString, OsString)| [name, value].join("=".as_ref() as &std::ffi::OsStr);
    // Arguments and the environment came from C strings, so they have no NUL.
    let c_string = |text: OsString| CString::new(text.into_vec()).unwrap_or_default();
    let environment: Vec<_> = theirs.chain(ours.clone()).map(entry).map(c_string).collect();
    let command: Vec<_> = args.command.iter().cloned().map(c_string).collect();
    let program = command.first().cloned().unwrap_or_default();

    inherited.restore_dispositions();
    let Err(error) = nix::unistd::execvpe(&program, &command, &environment);
    let (exit, remedy) = match error {
        Errno::ENOENT => (Exit::NotFound, "check its name and your PATH"),
        _ => (Exit::NotExecutable, "check that it is an executable file"),
    };
    Failure::new(
        exit,
        format!("cannot run {}: {}; {remedy}", program.to_string_lossy(), error.desc()),
    )
}

/// A caller's `taskset` would otherwise keep the job off some of its own CPUs.
fn use_whole_cpuset(cpus: &CpuSet) {
    let mut mask = [0_u64; 128];
    cpus.iter().for_each(|cpu| mask[usize::from(cpu / 64)] |= 1 << (cpu % 64));
    // SAFETY: the kernel reads the length given, which is the array's. `cpu_set_t` is too short for
    // the 8192 CPUs that a `CpuSet` can name.
    unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) };
}
