//! The harness's command line.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use holdover_vm_e2e::{
    COUNT_INSTRUCTIONS, Guest, Kernel, batch, cluster, despite_stale_breakpoints, programs,
};

/// Runs holdover's tests on Debian's kernels in QEMU.
#[derive(Parser)]
enum Cli {
    /// Run the scenarios and the bare-metal suite
    Test {
        /// May be repeated [default: all]
        #[arg(long)]
        kernel: Vec<Kernel>,
        /// Leave out the bare-metal suite
        #[arg(long)]
        scenarios: bool,
        /// Run only the tests whose names have one of these in them
        filters: Vec<String>,
    },
    /// Open a shell in the guest
    Shell {
        #[arg(long, default_value = "6.12")]
        kernel: Kernel,
    },
    /// Run a bash script in the guest
    Run {
        #[arg(long, default_value = "6.12")]
        kernel: Kernel,
        script: String,
    },
    /// Bring up a one-node Kubernetes with the chart installed, and run something against it
    Cluster {
        #[command(flatten)]
        options: cluster::Options,
        #[command(subcommand)]
        task: cluster::Task,
    },
    /// Build the package, and run its tests under systemd and Slurm
    Batch {
        #[arg(long, default_value = "6.12")]
        kernel: Kernel,
        /// Run only the tests whose names have one of these in them. What follows -- goes to them too
        filters: Vec<String>,
    },
    /// Run these parts of the benchmark in the guest, whose kernel allows the file probes
    Bench {
        #[arg(long, default_value = "6.12")]
        kernel: Kernel,
        /// Make each instruction take one nanosecond by the guest's clock
        #[arg(long)]
        count_instructions: bool,
        parts: Vec<String>,
    },
    /// Put the programs and `suites.sh`, which runs them, in a directory for another machine
    Stage { dir: PathBuf },
}

const SUITES_SCRIPT: &str = include_str!("../image/suites.sh");

fn main() -> Result<()> {
    match Cli::parse() {
        Cli::Cluster { options, task } => cluster::run(&options, &task),
        Cli::Batch { kernel, filters } => {
            run_suite(batch::boot(kernel)?, "exec ./batch --test-threads 1 \"$@\"", &filters)
        }
        Cli::Bench { kernel, count_instructions, parts } => {
            let args = if count_instructions { COUNT_INSTRUCTIONS } else { "" };
            let guest = Guest::boot(kernel, &programs::build_for_bench()?, args)?;
            run_suite(guest, "ROUNDS=20 exec ./bench \"$@\"", &parts)
        }
        Cli::Shell { kernel } => holdover_vm_e2e::shell(kernel, &programs::build_for_suites()?),
        Cli::Run { kernel, script } => {
            let status = Guest::boot(kernel, &programs::build_for_suites()?, "")?
                .stream(&script, &mut std::io::stdout())?;
            ensure!(status == 0, "the script exited with {status}");
            Ok(())
        }
        Cli::Stage { dir } => {
            std::fs::create_dir_all(&dir)?;
            std::fs::write(dir.join("suites.sh"), SUITES_SCRIPT)?;
            programs::build_for_suites()?
                .iter()
                .try_for_each(|(name, file)| std::fs::copy(file, dir.join(name)).map(drop))?;
            Ok(())
        }
        Cli::Test { kernel, scenarios, filters } => {
            let (programs, mut failures) = (programs::build_for_suites()?, 0);
            for kernel in if kernel.is_empty() { Kernel::ALL.to_vec() } else { kernel } {
                if let Err(error) = test(kernel, &programs, scenarios, &filters) {
                    eprintln!("vm-e2e: {kernel:?}: {error:#}");
                    failures += 1;
                }
            }
            ensure!(failures == 0, "the tests failed on {failures} of the kernels");
            Ok(())
        }
    }
}

fn test(
    kernel: Kernel,
    programs: &[(&str, PathBuf)],
    scenarios: bool,
    filters: &[String],
) -> Result<()> {
    let script = format!("scenarios_only={scenarios}\n{SUITES_SCRIPT}");
    // The scenarios expect the last CPU but one to be isolated.
    let boot = || Guest::boot(kernel, programs, "isolcpus=6");
    despite_stale_breakpoints(|| run_suite(boot()?, &script, filters))
}

fn run_suite(mut guest: Guest, script: &str, filters: &[String]) -> Result<()> {
    let quoted: Vec<_> =
        filters.iter().map(|filter| format!("'{}'", filter.replace('\'', r"'\''"))).collect();
    let timeout =
        std::env::var("HOLDOVER_TEST_TIMEOUT").map_or(Ok(120), |text| text.parse::<u32>())?;
    let settings = format!("export HOLDOVER_TEST_LOGS=/share/logs HOLDOVER_TEST_TIMEOUT={timeout}");
    let script = format!("{settings}; set -- {}; cd /opt/holdover\n{script}", quoted.join(" "));
    match guest.stream(&script, &mut std::io::stdout())? {
        0 => Ok(()),
        _ => Err(guest.fail("tests failed")),
    }
}
