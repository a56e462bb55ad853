//! The `holdover` binary. `lib.rs` has the map.

fn main() -> std::process::ExitCode {
    holdover::main()
}
