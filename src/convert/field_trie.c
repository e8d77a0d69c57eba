/*
 * field_trie.c
 *		A trie of field names that maps document paths to columns.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "port/pg_bitutils.h"

#include "convert/field_trie.h"

/* Returns the bucket that holds "name", or the empty bucket where it belongs. */
static McdcTrieNode **
find_bucket(const McdcTrieNode *parent, const char *name, int length)
{
	for (uint32 i = hash_bytes((const uint8 *) name, length);; i++)
	{
		McdcTrieNode **bucket = &parent->buckets[i & parent->bucket_mask];

		if (*bucket == NULL || ((*bucket)->name_length == length &&
								memcmp((*bucket)->name, name, length) == 0))
			return bucket;
	}
}

McdcTrieNode *
mcdc_trie_find_child(const McdcTrieNode *parent, const char *name, int length)
{
	return parent->children == NIL ? NULL : *find_bucket(parent, name, length);
}

static McdcTrieNode *
add_child(McdcTrieNode *parent, const char *name)
{
	McdcTrieNode *child = palloc0(sizeof(McdcTrieNode));
	int first_unhashed_index = list_length(parent->children);
	ListCell *cell;

	child->name = name;
	child->name_length = strlen(name);
	parent->children = lappend(parent->children, child);
	if (list_length(parent->children) * 2 > parent->bucket_mask)
	{
		parent->bucket_mask = pg_nextpower2_32(list_length(parent->children) * 4) - 1;
		parent->buckets = palloc0(sizeof(McdcTrieNode *) * (parent->bucket_mask + 1));
		first_unhashed_index = 0;
	}
	for_each_from(cell, parent->children, first_unhashed_index)
	{
		McdcTrieNode *node = lfirst(cell);

		*find_bucket(parent, node->name, node->name_length) = node;
	}
	return child;
}

McdcTrieNode *
mcdc_trie_insert(McdcTrieNode *root, const McdcPath *path, bool needed)
{
	McdcTrieNode *node = root;

	for (int i = 0; i < path->component_count; i++)
	{
		McdcTrieNode *child = mcdc_trie_find_child(node, path->components[i],
												   strlen(path->components[i]));

		node = child ? child : add_child(node, path->components[i]);
		node->needed |= needed;
	}
	return node;
}
