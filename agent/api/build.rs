//! Generates the API's code with `protox`, so that building needs no `protoc`.

/// Each field of an enum type, and that type. prost stores them as integers; JSON gets their names.
const ENUM_FIELDS: [(&str, &str); 14] = [
    ("Evidence.tasks", "Source"),
    ("Evidence.files", "Source"),
    ("Enforcement.cpus", "Mechanism"),
    ("Enforcement.devices", "Mechanism"),
    ("Hold.phase", "Phase"),
    ("Hold.cause", "Cause"),
    ("Hold.stage", "Stage"),
    ("Event.kind", "Kind"),
    ("Event.cause", "Cause"),
    ("Event.via", "Source"),
    ("Span.state", "State"),
    ("Job.outcome", "Outcome"),
    ("Job.cause", "Cause"),
    ("Member.state", "Use"),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut builder = tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        .type_attribute(".", "#[derive(serde::Serialize)]");
    for (field, kind) in ENUM_FIELDS {
        let attribute =
            format!("#[serde(serialize_with = \"crate::named::by_name::<{kind}, _>\")]");
        builder = builder.field_attribute(format!(".holdover.v1.{field}"), attribute);
    }
    Ok(builder.compile_fds(protox::compile(["holdover/v1/holdover.proto"], ["proto"])?)?)
}
