//! Generates the test programs' side of the kubelet's API and of the runtime's.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(
        ["device_plugin.proto", "dra.proto", "registration.proto", "runtime.proto"],
        ["proto"],
    )?;
    Ok(tonic_prost_build::configure().build_transport(false).compile_fds(files)?)
}
