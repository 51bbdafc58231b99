//! Rows to Parquet. Lists and maps keep their nesting; values of mixed types become text.
//!
//! Arrow would do this, but its crates add minutes to a first build.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use parquet::basic::{Compression, ConvertedType, Repetition, Type as Physical};
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{Type, TypePtr};
use serde_json::Value;

use crate::table::{Table, cell};

const ROWS_PER_GROUP: usize = 16_384;

#[derive(PartialEq)]
enum Shape {
    Unknown,
    Flag,
    Integer,
    Float,
    Text,
    List(Box<Shape>),
    Map(IndexMap<String, Shape>),
}

/// One leaf column: its values, with Parquet's definition and repetition levels.
#[derive(Clone, Default)]
struct Leaf<'a> {
    values: Vec<&'a Value>,
    defined: Vec<i16>,
    repeated: Vec<i16>,
}

#[derive(Clone, Copy, Default)]
struct Level {
    defined: i16,
    repeated: i16,
    lists: i16,
}

pub fn write_parquet(table: &Table, out: impl Write + Send) -> Result<()> {
    let mut shape = Shape::Unknown;
    table.rows()?.try_for_each(|row| row.map(|row| shape.widen(&row.into())))?;
    ensure!(shape != Shape::Unknown, "Parquet cannot hold a table with no columns");
    let schema = Type::group_type_builder("rows")
        .with_fields(shape.field("rows")?.get_fields().to_vec())
        .build()?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut file = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties))?;

    let mut rows = table.rows()?.peekable();
    while rows.peek().is_some() {
        let group = rows
            .by_ref()
            .take(ROWS_PER_GROUP)
            .map(|row| row.map(Value::Object))
            .collect::<Result<Vec<_>>>()?;
        let mut leaves = vec![Leaf::default(); shape.leaves()];
        // A row itself cannot be null, so it adds no level.
        group.iter().for_each(|row| {
            shape.shred(row, Level { defined: -1, ..Level::default() }, &mut leaves)
        });
        let mut writer = file.next_row_group()?;
        for leaf in &leaves {
            let Some(mut column) = writer.next_column()? else { break };
            leaf.write(column.untyped())?;
            column.close()?;
        }
        writer.close()?;
    }
    file.close()?;
    Ok(())
}

impl Shape {
    fn widen(&mut self, value: &Value) {
        if *self == Self::Unknown {
            *self = match value {
                Value::Null => return,
                Value::Bool(_) => Self::Flag,
                Value::Number(_) => Self::Integer,
                Value::String(_) => Self::Text,
                Value::Array(_) => Self::List(Box::new(Self::Unknown)),
                Value::Object(map) if map.is_empty() => return,
                Value::Object(_) => Self::Map(IndexMap::new()),
            };
        }
        match (&mut *self, value) {
            (_, Value::Null) | (Self::Flag, Value::Bool(_)) | (Self::Float, Value::Number(_)) => {}
            (Self::Integer, Value::Number(number)) if number.is_i64() => {}
            (Self::Integer, Value::Number(number)) if number.is_f64() => *self = Self::Float,
            (Self::List(item), Value::Array(items)) => {
                items.iter().for_each(|value| item.widen(value))
            }
            (Self::Map(fields), Value::Object(map)) => {
                for (name, value) in map {
                    fields.entry(name.clone()).or_insert(Self::Unknown).widen(value);
                }
            }
            _ => *self = Self::Text,
        }
    }

    fn field(&self, name: &str) -> Result<TypePtr> {
        let leaf = |physical| Type::primitive_type_builder(name, physical);
        let group = |name, repetition, fields| {
            Type::group_type_builder(name).with_repetition(repetition).with_fields(fields)
        };
        Ok(Arc::new(match self {
            Self::Flag => leaf(Physical::BOOLEAN).build()?,
            Self::Integer => leaf(Physical::INT64).build()?,
            Self::Float => leaf(Physical::DOUBLE).build()?,
            Self::Text | Self::Unknown => {
                leaf(Physical::BYTE_ARRAY).with_converted_type(ConvertedType::UTF8).build()?
            }
            Self::List(item) => {
                let list =
                    group("list", Repetition::REPEATED, vec![item.field("element")?]).build()?;
                group(name, Repetition::OPTIONAL, vec![Arc::new(list)])
                    .with_converted_type(ConvertedType::LIST)
                    .build()?
            }
            Self::Map(fields) => {
                let fields =
                    fields.iter().map(|(name, shape)| shape.field(name)).collect::<Result<_>>()?;
                group(name, Repetition::OPTIONAL, fields).build()?
            }
        }))
    }

    fn leaves(&self) -> usize {
        match self {
            Self::List(item) => item.leaves(),
            Self::Map(fields) => fields.values().map(Self::leaves).sum(),
            _ => 1,
        }
    }

    fn shred<'a>(&self, value: &'a Value, level: Level, mut leaves: &mut [Leaf<'a>]) {
        let present = Level { defined: level.defined + 1, ..level };
        match (self, value) {
            (_, Value::Null) => leaves.iter_mut().for_each(|leaf| leaf.mark(level)),
            (Self::List(_), Value::Array(items)) if items.is_empty() => {
                leaves.iter_mut().for_each(|leaf| leaf.mark(present))
            }
            (Self::List(item), Value::Array(items)) => {
                let lists = level.lists + 1;
                for (index, value) in items.iter().enumerate() {
                    let repeated = if index == 0 { level.repeated } else { lists };
                    item.shred(
                        value,
                        Level { defined: present.defined + 1, repeated, lists },
                        leaves,
                    );
                }
            }
            (Self::Map(fields), _) => {
                for (name, shape) in fields {
                    let (own, rest) = leaves.split_at_mut(shape.leaves());
                    shape.shred(&value[name], present, own);
                    leaves = rest;
                }
            }
            // An empty map that was met before the column's shape was known.
            (Self::Flag | Self::Integer | Self::Float | Self::List(_), Value::Object(_)) => {
                self.shred(&Value::Null, level, leaves)
            }
            _ => {
                leaves[0].values.push(value);
                leaves[0].mark(present);
            }
        }
    }
}

impl Leaf<'_> {
    fn mark(&mut self, level: Level) {
        self.defined.push(level.defined);
        self.repeated.push(level.repeated);
    }

    fn each<T>(&self, convert: impl Fn(&Value) -> Option<T>) -> Vec<T> {
        self.values.iter().filter_map(|value| convert(value)).collect()
    }

    fn write(&self, column: &mut ColumnWriter) -> Result<usize> {
        let (defined, repeated) = (Some(self.defined.as_slice()), Some(self.repeated.as_slice()));
        let text = |value: &Value| Some(ByteArray::from(cell::display(value).as_ref()));
        Ok(match column {
            ColumnWriter::BoolColumnWriter(column) => {
                column.write_batch(&self.each(Value::as_bool), defined, repeated)?
            }
            ColumnWriter::Int64ColumnWriter(column) => {
                column.write_batch(&self.each(Value::as_i64), defined, repeated)?
            }
            ColumnWriter::DoubleColumnWriter(column) => {
                column.write_batch(&self.each(Value::as_f64), defined, repeated)?
            }
            ColumnWriter::ByteArrayColumnWriter(column) => {
                column.write_batch(&self.each(text), defined, repeated)?
            }
            _ => anyhow::bail!("the schema has a column of an unexpected type"),
        })
    }
}
