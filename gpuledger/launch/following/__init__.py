"""Follows the engines that a script starts, since reading shell syntax cannot find them all.

scanner       finds them among the command's descendants
terms         what each would claim, given the user's options
lease_use     whether the script uses its lease, which must then stay
tenancy       whether that lease already has the room for the next engine
unrecorded    the exits under that lease, until the daemon has them
follower      gets each a turn, and pauses it meanwhile
shared_turn   a further turn, for an engine that stays under the command's lease
"""
