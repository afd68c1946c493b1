//! The operations as types, so that posting one that a transport lacks does not compile.

use super::destination::Route;

/// A SEND to the connected peer.
#[derive(Debug)]
pub enum Send {}

/// A SEND to a [`Destination`](crate::Destination).
#[derive(Debug)]
pub struct SendTo<'a>(pub(super) &'a Route);

/// An RDMA WRITE.
#[derive(Debug)]
pub enum Write {}

/// An RDMA READ.
#[derive(Debug)]
pub enum Read {}

/// A compare-and-swap or a fetch-and-add.
#[derive(Debug)]
pub enum Atomic {}

/// The operation `O`, on an extended reliable connection.
#[derive(Debug)]
pub struct ToSrq<O>(std::marker::PhantomData<O>);

/// The WRITE or READ `O`, at a [`Destination`](crate::Destination).
#[derive(Debug)]
pub struct To<'a, O>(pub(super) &'a Route, pub(super) std::marker::PhantomData<&'a O>);
