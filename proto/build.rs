//! Compiles every file under `fairlead/`.
//!
//! Resources and their requests and replies become the generic types in `src/resource.rs`, and
//! each RPC becomes a typed constant, so that one client and one router serve the whole API.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use prost_build::{Config, Service, ServiceGenerator};
use prost_reflect::{DescriptorPool, MessageDescriptor};

const PACKAGES: [(&str, &str); 2] = [("fairlead.v1", "v1"), ("fairlead.internal.v1", "internal")];

/// The generic type behind each kind's `ApplyKindRequest` and the like.
const ENVELOPES: [(&str, &str); 4] =
    [("Apply", "Request"), ("Apply", "Response"), ("List", "Response"), ("Watch", "Response")];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=fairlead");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_imports(true).include_source_info(true);
    for (package, _) in PACKAGES {
        compiler.open_files(files(Path::new(&package.replace('.', "/")))?)?;
    }
    // Only this encoding keeps extension options.
    let descriptors = compiler.encode_file_descriptor_set();
    let pool = DescriptorPool::decode(descriptors.as_slice())?;
    fs::write(out.join("descriptors.bin"), descriptors)?;

    let mut config = Config::new();
    config.btree_map(["."]).bytes([".fairlead.internal.v1.LogEntry"]);
    config.service_generator(Box::new(Methods));
    for (package, module) in PACKAGES {
        let mut kinds = String::new();
        for message in pool.all_messages().filter(|message| message.package_name() == package) {
            if let Some(global) = kind_is_global(&message) {
                declare_kind(&mut config, &mut kinds, &message, module, global)?;
            }
        }
        fs::write(out.join(format!("{package}.kinds.rs")), kinds)?;
    }
    config.compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}

fn files(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

/// None if the message is not a resource.
fn kind_is_global(message: &MessageDescriptor) -> Option<bool> {
    let kind = message.parent_pool().get_extension_by_name("fairlead.v1.kind")?;
    let options = message.options();
    let options = options.has_extension(&kind).then(|| options.get_extension(&kind))?;
    options.as_message()?.get_field_by_name("global")?.as_bool()
}

fn declare_kind(
    config: &mut Config,
    code: &mut String,
    message: &MessageDescriptor,
    module: &str,
    global: bool,
) -> std::fmt::Result {
    let (package, kind) = (message.package_name(), message.name());
    config.extern_path(format!(".{package}.{kind}"), format!("crate::{module}::{kind}"));
    for (verb, part) in ENVELOPES {
        let generic = format!("crate::{verb}{part}<crate::{module}::{kind}>");
        config.extern_path(format!(".{package}.{verb}{kind}{part}"), generic);
    }
    writeln!(
        code,
        r#"pub type {kind} = crate::Resource<{kind}Spec>;
        impl crate::Spec for {kind}Spec {{
            type Status = {kind}Status;
            const KIND: &'static str = "{kind}";
            const GLOBAL: bool = {global};
            const PATHS: crate::Paths = crate::Paths {{
                apply: "/{package}.{kind}Service/Apply",
                get: "/{package}.{kind}Service/Get",
                list: "/{package}.{kind}Service/List",
                delete: "/{package}.{kind}Service/Delete",
                watch: "/{package}.{kind}Service/Watch",
            }};
        }}
        impl crate::Conditions for {kind}Status {{
            fn conditions(&self) -> &[crate::v1::Condition] {{ &self.conditions }}
            fn conditions_mut(&mut self) -> &mut Vec<crate::v1::Condition> {{ &mut self.conditions }}
        }}"#
    )
}

/// Writes `pub mod foo_service { pub const BAR: Unary<BarRequest, BarResponse> = ...; }`.
struct Methods;

impl ServiceGenerator for Methods {
    fn generate(&mut self, service: Service, code: &mut String) {
        let in_parent =
            |name: &str| if name.starts_with("crate::") { name.to_owned() } else { format!("super::{name}") };
        *code += &format!("pub mod {} {{\n", heck::AsSnakeCase(&service.name));
        for method in &service.methods {
            assert!(!method.client_streaming, "{}: the router has no client streams", method.proto_name);
            let shape = if method.server_streaming { "Streaming" } else { "Unary" };
            method.comments.append_with_indent(0, code);
            *code += &format!(
                "pub const {}: crate::{shape}<{}, {}> = crate::{shape}::new(\"/{}.{}/{}\");\n",
                method.name.to_uppercase(),
                in_parent(&method.input_type),
                in_parent(&method.output_type),
                service.package,
                service.proto_name,
                method.proto_name,
            );
        }
        *code += "}\n";
    }
}
