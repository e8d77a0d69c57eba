/*
 * field_trie.h
 *		A trie of field names that maps document paths to columns.
 */
#ifndef MCDC_FIELD_TRIE_H
#define MCDC_FIELD_TRIE_H

#include "document/field_path.h"
#include "document/raw_bson.h"

typedef struct McdcTrieNode
{
	const char *name;
	int name_length;
	List *columns;		  /* the caller's entries for this path */
	bool needed;		  /* true if a needed column is in this subtree */
	uint64 last_seen_row; /* caller's number of the last row with this field */

	List *children;
	struct McdcTrieNode **buckets; /* open-addressing hash table of the children */
	uint32 bucket_mask;

	/*
	 * Most documents of a collection have the same field order, so each node caches
	 * the node that followed it last time, which avoids a hash lookup.
	 */
	struct McdcTrieNode *predicted_first_child;
	struct McdcTrieNode *predicted_next_sibling;
} McdcTrieNode;

/*
 * Returns the node for "path" under "root", creating missing nodes.  If "needed",
 * marks every node on the path as needed.  A new root must be zeroed.
 */
extern McdcTrieNode *mcdc_trie_insert(McdcTrieNode *root, const McdcPath *path,
									  bool needed);

/* Returns the child of "parent" called "name" ("length" bytes), or NULL. */
extern McdcTrieNode *mcdc_trie_find_child(const McdcTrieNode *parent, const char *name,
										  int length);

/*
 * Returns the child of "parent" for "field", or NULL, and advances *prediction.  Set
 * *prediction to &parent->predicted_first_child at the start of each document.
 */
static inline McdcTrieNode *
mcdc_trie_find_next_child(const McdcTrieNode *parent, const McdcField *field,
						  McdcTrieNode ***prediction)
{
	McdcTrieNode *child = **prediction;

	if (child == NULL || child->name_length != field->name_length ||
		!mcdc_bytes_equal(child->name, field->name, field->name_length))
	{
		child = mcdc_trie_find_child(parent, field->name, field->name_length);
		if (child == NULL)
			return NULL;
		**prediction = child;
	}
	*prediction = &child->predicted_next_sibling;
	return child;
}

#endif /* MCDC_FIELD_TRIE_H */
