"""Every private name of PyG that this library leans on. Start-up checks a fast batch against PyG's own all the same."""

from __future__ import annotations

from typing import Any


def stores_of(graph: Any) -> dict[Any, Any]:
    """By node type, by relation, or under "" for the graph's own attributes."""
    return {store._key or "": store for store in graph.stores}


def values_of(store: Any) -> dict[str, Any]:
    return store._mapping  # several times as fast as the store's own methods


def drop_types(graph: Any) -> None:
    """`del graph[key]` confuses a relation with a node type of the same name."""
    if hasattr(graph, "edge_types"):
        graph._node_store_dict.clear()
        graph._edge_store_dict.clear()


def joined_graphs(dataset: Any) -> Any:
    """The one large graph in which an InMemoryDataset keeps all its graphs."""
    return dataset._data


def node_counts_of(store: Any) -> list[int] | None:
    return getattr(store, "_num_nodes", None)


def set_node_counts(store: Any, counts: list[int]) -> None:
    store.num_nodes = sum(counts)
    store._num_nodes = counts


def set_graph_count(batch: Any, count: int) -> None:
    """Also forget where the graphs begin."""
    batch._num_graphs = count
    batch._slice_dict, batch._inc_dict = {}, {}


def boundaries_of(batch: Any, key: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """For each attribute of a store, where each graph's rows begin, and what was added to them."""
    if not key:
        return batch._slice_dict, batch._inc_dict
    return batch._slice_dict.setdefault(key, {}), batch._inc_dict.setdefault(key, {})
