//! An RPC's path together with its message types. The build script writes one constant for each.

use std::marker::PhantomData;

pub struct Unary<Request, Reply> {
    pub path: &'static str,
    messages: PhantomData<fn(Request) -> Reply>,
}

impl<Request, Reply> Unary<Request, Reply> {
    pub const fn new(path: &'static str) -> Self {
        Self { path, messages: PhantomData }
    }
}

/// One request, and a stream of replies.
pub struct Streaming<Request, Reply> {
    pub path: &'static str,
    messages: PhantomData<fn(Request) -> Reply>,
}

impl<Request, Reply> Streaming<Request, Reply> {
    pub const fn new(path: &'static str) -> Self {
        Self { path, messages: PhantomData }
    }
}
