//! Writing manifests in one line.

/// One document, with its separator. `spec` is YAML in flow style, and `name` may go on with more metadata.
pub fn manifest(kind: &str, name: &str, spec: &str) -> String {
    format!("---\n{{apiVersion: fairlead.dev/v1, kind: {kind}, metadata: {{name: {name}}}, spec: {spec}}}\n")
}
